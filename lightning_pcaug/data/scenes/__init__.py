"""Scans of any size: their preparation, cache, crops and datamodules."""
