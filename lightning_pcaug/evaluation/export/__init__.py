"""Exports a trained network to a file that runs without this package."""
