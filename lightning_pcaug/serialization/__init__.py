"""Specifications of objects as plain data, and the checkpoints that hold them.

This file imports nothing, so that `migrations` and `paths` can be imported without torch.
"""
