"""The built-in datamodules."""
