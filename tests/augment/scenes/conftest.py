from tests.ops.packed.conftest import device

__all__ = ["device"]
