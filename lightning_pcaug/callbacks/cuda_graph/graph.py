"""The CUDA side of capturing a step."""

import gc
import warnings
from collections.abc import Callable
from typing import Any

import torch

Step = Callable[[], Any]


class CudaGraph:
    """Records a step's kernels once, and launches them all with one call from then on."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Autograd ties each weight to a stream, so eager steps use the one that records.
        self._stream = torch.cuda.Stream(device)
        self._graph = torch.cuda.CUDAGraph()

    @staticmethod
    def supports_device(device: torch.device) -> bool:
        return device.type == "cuda"

    def run(self, step: Step) -> Any:
        """Run the step eagerly."""
        outer = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(outer)
        with torch.cuda.stream(self._stream):
            result = step()
        outer.wait_stream(self._stream)
        return result

    def run_detecting_sync(self, step: Step) -> tuple[Any, str | None]:
        """Run the step eagerly. Also return the first source line that waited for the GPU."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                # Torch's warning has no category of its own, so a known sync supplies an example.
                caught.clear()
                torch.zeros((), device=self._device).item()
                examples = {str(warning.message) for warning in caught}
                caught.clear()
                result = self.run(step)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        syncs = (warning for warning in caught if str(warning.message) in examples)
        return result, next((f"{sync.filename}:{sync.lineno}" for sync in syncs), None)

    def record(self, step: Step) -> Any:
        """Run the step's Python without its kernels. The graph owns the returned tensors."""
        self._graph = torch.cuda.CUDAGraph()
        gc.collect()  # Freeing an earlier graph during the recording would invalidate it.
        rng = torch.cuda.default_generators[self._device.index]
        state, outer = rng.clone_state(), torch.cuda.current_stream(self._device)
        try:
            # A loader's thread may pin memory during the recording.
            with torch.cuda.graph(
                self._graph, stream=self._stream, capture_error_mode="thread_local"
            ):
                return step()
        except RuntimeError:
            # A failed recording leaves the RNG and the stream in their capture state.
            rng.graphsafe_set_state(state)
            torch.cuda.set_stream(outer)
            raise

    def replay(self) -> None:
        self._graph.replay()
