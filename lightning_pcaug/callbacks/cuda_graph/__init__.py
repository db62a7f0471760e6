"""Replays each training step as one CUDA graph, where the result is the same."""

from lightning_pcaug.callbacks.cuda_graph.steps import CapturedSteps

__all__ = ["CapturedSteps"]
