"""Point-cloud augmentation for PyTorch Lightning.

Clouds are `[B, N, C]` tensors, xyz first and y up. Names load on first use, so taking `match`
alone imports neither Lightning nor W&B.
"""

import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_pcaug.augment import *  # noqa: F403
    from lightning_pcaug.callbacks import *  # noqa: F403
    from lightning_pcaug.config.lightning_cli import *  # noqa: F403
    from lightning_pcaug.data import *  # noqa: F403
    from lightning_pcaug.evaluation import *  # noqa: F403
    from lightning_pcaug.experiments import *  # noqa: F403
    from lightning_pcaug.models import *  # noqa: F403
    from lightning_pcaug.modules import *  # noqa: F403
    from lightning_pcaug.ops import *  # noqa: F403
    from lightning_pcaug.tasks import *  # noqa: F403
else:
    # From the lightest to import to the heaviest.
    _LAYERS = (
        "ops",
        "augment",
        "models",
        "data",
        "tasks",
        "callbacks",
        "modules",
        "evaluation",
        "experiments",
        "config.lightning_cli",
    )

    def _import_layers() -> Any:
        return (importlib.import_module(f"{__name__}.{layer}") for layer in _LAYERS)

    def __getattr__(name: str) -> Any:
        if name == "__all__":
            return sorted(public for layer in _import_layers() for public in layer.__all__)
        if name.isidentifier() and not name.startswith("_"):
            if importlib.util.find_spec(f"{__name__}.{name}"):
                return importlib.import_module(f"{__name__}.{name}")
            for layer in _import_layers():
                if name in layer.__all__:
                    return getattr(layer, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __getattr__("__all__")
