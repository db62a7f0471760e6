"""Presets, and the resolution of settings."""
