"""The disk cache of prepared clouds."""
