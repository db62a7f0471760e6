"""Built-in aerial tiles that need no download."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from lightning_pcaug.atomic import replace_file
from lightning_pcaug.data.cache.entries import get_cache_directory
from lightning_pcaug.data.scenes.datamodule import SceneDataModule

# The classification codes of the LAS specification.
_OTHER, _GROUND, _TREE, _BUILDING = 1, 2, 5, 6
_PART_NAMES: dict[int | str, str] = {
    _OTHER: "car",
    _GROUND: "ground",
    _TREE: "tree",
    _BUILDING: "building",
}
_TILE_SIZE, POINTS_PER_SQUARE_METRE = 60, 8
# The side of a square that holds one building, or several trees or cars.
_BLOCK_SIZE = 15
_SURVEY_ORIGIN = (650_000, 6_860_000, 30)
_TILE_NAMES = ("train/0.laz", "train/1.laz", "train/2.laz", "train/3.laz", "test/4.laz")


class SyntheticSceneDataModule(SceneDataModule):
    """A `SceneDataModule` of five generated aerial tiles, which needs no download.

    The classes are ground, tree, building and car, and one tile is the test split. The tiles are
    LAZ files under the attribute `root`, in the cache directory, so `pcaug predict` can label them.

    Args:
        **kwargs: The arguments of `SceneDataModule`, except `root` and `part_names`.
    """

    def __init__(self, **kwargs: Any) -> None:
        root = get_cache_directory() / "synthetic-scenes"
        for seed, name in enumerate(_TILE_NAMES):
            if not (root / name).exists():
                write_synthetic_tile(root / name, seed)
        super().__init__(root=root, part_names=_PART_NAMES, **kwargs)
        for name in "root", "part_names":  # This constructor does not take them from a checkpoint.
            self.hparams.pop(name, None)


def write_synthetic_tile(path: Path, seed: int, size: int = _TILE_SIZE) -> None:
    """Write a labelled LAS or LAZ file of a square with sides of `size` metres."""
    import laspy

    header = laspy.LasHeader(version="1.4", point_format=6)
    header.offsets, header.scales = np.array(_SURVEY_ORIGIN), np.full(3, 0.01)
    xyz, codes = map(np.concatenate, zip(*_generate_blocks(seed, size), strict=True))
    tile = laspy.LasData(header)
    tile.x, tile.y, tile.z = (xyz + _SURVEY_ORIGIN + (seed * size, 0, 0)).T
    tile.classification = codes
    rng = np.random.default_rng(seed)
    return_counts = np.where(codes == _TREE, rng.integers(1, 5, len(codes), np.uint8), 1)
    tile.number_of_returns, tile.return_number = return_counts, rng.integers(return_counts) + 1
    tile.intensity = rng.integers(500, 2000, len(codes), np.uint16) // return_counts
    with replace_file(path) as file:
        tile.write(file, do_compress=path.suffix == ".laz", laz_backend=laspy.LazBackend.Lazrs)


def _generate_blocks(seed: int, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the `[n, 3]` points and `[n]` codes of each block, as seen from above."""
    rng = np.random.default_rng(seed)
    for block in np.ndindex(size // _BLOCK_SIZE, size // _BLOCK_SIZE):
        xy = rng.uniform(0, _BLOCK_SIZE, (POINTS_PER_SQUARE_METRE * _BLOCK_SIZE**2, 2))
        heights, codes = np.zeros(len(xy)), np.full(len(xy), _GROUND, np.uint8)
        code = (_BUILDING, _TREE, _OTHER)[(seed + block[0] + 2 * block[1]) % 3]
        for _ in range(1 if code == _BUILDING else 3):
            surface = _generate_surface(code, xy, rng)
            is_visible = surface > heights
            heights[is_visible], codes[is_visible] = surface[is_visible], code
        x, y = (xy + np.multiply(block, _BLOCK_SIZE)).T
        terrain = 1.5 * np.sin(x / 17 + seed) + np.cos(y / 11) + rng.normal(0, 0.02, len(x))
        yield np.stack([x, y, terrain + heights], 1), codes


def _generate_surface(code: int, xy: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the height of one object at each of `[n, 2]` positions in a block; 0 beside it."""
    angle = rng.uniform(0, np.pi)
    centre = rng.uniform(*((6, 9) if code == _BUILDING else (3, 12)), 2)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    along, across = np.abs((xy - centre) @ rotation).T
    if code == _BUILDING:
        is_inside = (along < rng.uniform(4, 5.5)) & (across < rng.uniform(2.5, 4))
        return is_inside * (rng.uniform(5, 9) - rng.uniform(0, 0.6) * across)
    if code == _TREE:
        crown = np.sqrt(np.maximum(rng.uniform(4, 9) - along**2 - across**2, 0))
        is_hit = (crown > 0) & (rng.random(len(xy)) < 0.8)
        return is_hit * (rng.uniform(4, 8) + crown * rng.uniform(-0.5, 1, len(xy)))
    return ((along < 2.2) & (across < 0.9)) * np.where(along < 1.2, 1.5, 0.9)
