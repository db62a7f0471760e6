"""ScanObjectNN (Uy et al., 2019): scanned objects of 15 classes."""

import warnings
from pathlib import Path
from typing import Any, Literal, get_args

from lightning_pcaug.data.datasets.built_in import BuiltInDataModule
from lightning_pcaug.data.datasets.hdf5 import Hdf5Dataset
from lightning_pcaug.data.shapes import Shapes
from lightning_pcaug.ops.checks import check_choice

Variant = Literal["OBJ_ONLY", "OBJ_BG", "PB_T25", "PB_T25_R", "PB_T50_R", "PB_T50_RS"]
Split = Literal["main_split", "split1", "split2", "split3", "split4"]

# fmt: off
CLASSES = (
    "bag", "bin", "box", "cabinet", "chair", "desk", "display", "door", "shelf", "table", "bed",
    "pillow", "sink", "sofa", "toilet",
)
# fmt: on
PERTURBED = {
    "PB_T25": "_augmented25_norot",
    "PB_T25_R": "_augmented25rot",
    "PB_T50_R": "_augmentedrot",
    "PB_T50_RS": "_augmentedrot_scale75",
}
DOWNLOAD_HINT = (
    "Its authors give it to those who accept their terms of use: see "
    "https://github.com/hkust-vgd/scanobjectnn. Extract h5_files.zip, and set root to the result."
)


class ScanObjectNNDataModule(BuiltInDataModule):
    """A datamodule for ScanObjectNN, a classification benchmark of scanned objects in 15 classes.

    A batch is `(points, labels)`, with `[B, N, 3]` points and `[B]` class indices. The data set is
    never downloaded, since its authors require accepting their terms of use.

    Args:
        root: The directory `h5_files`, its parent, or the directory of `split`. It may be
            read-only.
        variant: "OBJ_ONLY" for the objects alone, "OBJ_BG" for objects with their background, or
            one of the perturbed "PB_" variants. "PB_T50_RS" is the hardest.
        split: The authors' division into training and test shapes to use.
        val_fraction: The fraction of the training shapes that is held out for validation. By
            default 0.1, but 0 for a perturbed variant: those have several unmarked copies of each
            object, so validation would share objects with training.
        **kwargs: The arguments of `PointCloudDataModule`, such as `num_points` and `batch_size`.
    """

    keep_split_duplicates = True
    has_fixed_format = True

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        variant: Variant = "PB_T50_RS",
        split: Split = "main_split",
        val_fraction: float | None = None,
        **kwargs: Any,
    ) -> None:
        check_choice(variant, "variant", get_args(Variant))
        check_choice(split, "split", get_args(Split))
        default_fraction = 0.0 if variant in PERTURBED else 0.1
        super().__init__(
            val_fraction=default_fraction if val_fraction is None else val_fraction, **kwargs
        )
        self.hparams["val_fraction"] = val_fraction  # None must resolve again for another variant.
        self.root = None if root is None else Path(root).expanduser().resolve()
        self.variant, self.split = variant, split

    @property
    def all_class_names(self) -> list[str]:
        """The name of each label."""
        return list(CLASSES)

    def _read_shapes(self) -> Shapes:
        """Return the official training and test splits."""
        if self.val_fraction and self.variant in PERTURBED:
            warnings.warn(
                f"{self.variant} holds several copies of each object, so validation shares objects "
                "with training, and scores too high.",
                stacklevel=2,
            )
        directory, suffix = self._find_directory(), PERTURBED.get(self.variant, "")
        files = {
            directory / f"{name}_objectdataset{suffix}.h5": name for name in ("training", "test")
        }
        if absent := [file.name for file in files if not file.is_file()]:
            raise FileNotFoundError(f"{self.variant} needs {' and '.join(absent)} in {directory}")
        return Hdf5Dataset(files, class_names=self.all_class_names).load(self.settings)

    def _find_directory(self) -> Path:
        if self.root is None:
            raise ValueError(f"ScanObjectNN is not downloaded for you. {DOWNLOAD_HINT}")
        # With and without background, the files have the same names: only the directory differs.
        name = f"{self.split}_nobg" if self.variant == "OBJ_ONLY" else self.split
        for directory in self.root / name, self.root / "h5_files" / name, self.root.parent / name:
            if directory.is_dir() and directory.is_relative_to(self.root):
                return directory
        raise FileNotFoundError(f"{self.variant} needs {name}/ in {self.root}. {DOWNLOAD_HINT}")
