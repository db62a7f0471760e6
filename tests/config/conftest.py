from tests.cli.conftest import _use_empty_directory  # noqa: F401  (an autouse fixture)
