"""The callback that intercepts Lightning's optimization loop, to replay the step as a graph."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from lightning_pcaug import internals
from lightning_pcaug.callbacks.cuda_graph.graph import CudaGraph
from lightning_pcaug.callbacks.cuda_graph.guard import GraphGuard
from lightning_pcaug.callbacks.cuda_graph.optimizers import (
    DeviceLearningRates,
    fuse_optimizer,
    initialize_missing_momentum,
)
from lightning_pcaug.callbacks.cuda_graph.recording import Recording, list_tensors, map_tensors
from lightning_pcaug.callbacks.cuda_graph.safety import find_unsupported_reason
from lightning_pcaug.callbacks.required import RequiredCallback

if TYPE_CHECKING:
    from lightning_pcaug.modules import ClassificationModule

# Consecutive equal steps before one is recorded. They load kernels and fill the optimizer's state.
WARM_UP_STEPS = 2
# After this many consecutive eager steps, a message says that nothing is being recorded.
EAGER_STEPS_BEFORE_MESSAGE = 50

Step = Callable[..., Any]
Layout = list[tuple[torch.Size, torch.dtype, torch.device]]


class CapturedSteps(RequiredCallback):
    """Fuses the optimizers, compiles the networks if requested, and replays the step as a graph.

    Attributes:
        recording_count: How many graphs have been recorded.
        unsupported_reason: Why the step runs eagerly on a GPU, if it does.
    """

    def __init__(self, module: "ClassificationModule") -> None:
        super().__init__(module)
        self.recording_count = 0
        self.unsupported_reason: str | None = None
        self._graph: CudaGraph | None = None
        self._loop: Any = None
        self._compiled_forwards: dict[nn.Module, Callable[..., Any]] = {}
        self._log_calls: list[Callable[[], None]] = []
        self._eager_step_count = 0
        self._recording: Recording | None = None
        self._guard: GraphGuard | None = None
        self._layout: Layout | None = None
        self._equal_step_count = 0

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._trainer, module = trainer, self.module
        if module.compile_networks:
            self._compiled_forwards = {n: torch.compile(n.forward) for n in module.networks()}
        if module.capture is not False and CudaGraph.supports_device(module.device):
            self._graph = CudaGraph(module.device)
            self._check_support()
        if not getattr(trainer.precision_plugin, "scaler", None):
            self._fuse_optimizers()
        if self._graph or self._compiled_forwards:
            self._loop = internals.get_optimization_loop(trainer)
            self._loop.run = partial(self._run_batch, self._loop.run)

    def on_train_epoch_start(self, *_: Any) -> None:
        if self.module.capture:  # The user's code may depend on `current_epoch`.
            self._discard_recording()

    def on_train_batch_end(self, *_: Any) -> None:
        for log in self._log_calls:
            log()
        self._log_calls = []

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        if self._loop is not None:
            del self._loop.run
        self._loop = self._graph = self._recording = None

    def _run_batch(self, run_loop: Step, *arguments: Any) -> Any:
        """Process one batch, by replaying if nothing that the graph holds has changed."""
        *leading_arguments, step_arguments = arguments
        batch = step_arguments.get("batch")

        def step(batch: Any = batch) -> Any:
            replaced = step_arguments if batch is None else step_arguments | {"batch": batch}
            with self._patch_module():
                return run_loop(*leading_arguments, replaced)

        layout = [(t.shape, t.dtype, t.device) for t in list_tensors(batch)] if self._graph else []
        if self._guard and not self._guard.is_unchanged():
            self._discard_recording()
        if self._recording and layout == self._layout:
            self._eager_step_count = 0
            internals.add_global_steps(self._trainer, self._recording.update_count)
            return self._replay_step(batch)
        # A callback may have unfrozen weights, added a group, or loaded an optimizer's state.
        if self._graph:
            self._fuse_optimizers()
        for optimizer in self._trainer.optimizers:
            initialize_missing_momentum(optimizer)
        if self._graph is None:
            return step()
        self._eager_step_count += 1
        if self._eager_step_count == EAGER_STEPS_BEFORE_MESSAGE:
            rank_zero_info("Steps run eagerly while the batch's shape or a setting keeps changing.")
        # The recording is kept through a few other shapes, such as an epoch's smaller last batch.
        if self._recording and self._eager_step_count <= WARM_UP_STEPS:
            return self._graph.run(step)
        return self._warm_up_or_record(self._graph, step, batch, layout)

    def _warm_up_or_record(self, graph: CudaGraph, step: Step, batch: Any, layout: Layout) -> Any:
        if layout != self._layout:
            self._discard_recording()
        self._layout = layout
        self._equal_step_count += 1
        if self._equal_step_count < WARM_UP_STEPS:
            result = graph.run(step)
        elif self._equal_step_count == WARM_UP_STEPS:
            result = self._run_checked(graph, step)
        else:
            result = self._record_step(step, batch)
        self._guard = GraphGuard(self._trainer, self.module) if self._graph else None
        return result

    def _run_checked(self, graph: CudaGraph, step: Step) -> Any:
        """Run an eager step, and disable capture if it synchronizes or uses the host's RNGs."""
        rng_states = _get_host_rng_states(self.module.device)
        result, sync_location = graph.run_detecting_sync(step)
        if sync_location:
            self._disable_capture(f"it waits for the GPU at {sync_location}")
        elif self.module.capture and _get_host_rng_states(self.module.device) != rng_states:
            self._disable_capture("it draws random numbers on the host")
        return result

    def _record_step(self, step: Step, batch: Any) -> Any:
        self._check_support()
        if self._graph is None:
            return step()
        trainer, initial_step = self._trainer, self._trainer.global_step
        static_batch = map_tensors(batch, Tensor.clone)
        learning_rates = DeviceLearningRates(trainer.optimizers, self.module.device)
        try:
            with learning_rates.install():
                outputs = self._graph.record(partial(step, static_batch))
        except RuntimeError as error:
            self._disable_capture(f"recording it failed: {str(error).splitlines()[0]}")
            self.module.zero_grad()
            self._log_calls = []
            internals.add_global_steps(trainer, initial_step - trainer.global_step)
            return step()
        update_count = trainer.global_step - initial_step
        self._recording = Recording(
            self.module, static_batch, outputs, learning_rates, update_count, self._log_calls
        )
        self.recording_count += 1
        return self._replay_step(batch)

    def _replay_step(self, batch: Any) -> Any:
        assert self._graph is not None
        assert self._recording is not None
        self._recording.load_inputs(batch)
        self._graph.replay()
        self._log_calls = self._recording.log_calls
        return self._recording.publish_outputs()

    @contextmanager
    def _patch_module(self) -> Iterator[None]:
        """Run the networks compiled, and defer `self.log` to the end of the batch.

        Lightning accumulates logged values in Python, which a replay would skip.
        """
        patches = [(net, "forward", forward) for net, forward in self._compiled_forwards.items()]
        patches.append((self.module, "log", partial(self._defer_log, self.module.log)))
        originals = [vars(owner).get(name) for owner, name, _ in patches]
        for owner, name, value in patches:
            vars(owner)[name] = value
        try:
            yield
        finally:
            for (owner, name, _), original in zip(patches, originals, strict=True):
                del vars(owner)[name]
                if original is not None:
                    vars(owner)[name] = original

    def _defer_log(self, log: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        args, kwargs = apply_to_collection((args, kwargs), Tensor, Tensor.detach)
        self._log_calls.append(partial(log, *args, **kwargs))

    def _fuse_optimizers(self) -> None:
        for optimizer in self._trainer.optimizers:
            if not fuse_optimizer(optimizer, include_sgd=self._graph is not None) and self._graph:
                self._disable_capture(f"{type(optimizer).__name__} has no fused form here")

    def _check_support(self) -> None:
        if reason := find_unsupported_reason(self._trainer, self.module):
            self._disable_capture(reason)

    def _disable_capture(self, reason: str) -> None:
        self._graph, self.unsupported_reason = None, reason
        self._discard_recording()
        rank_zero_info(f"The training step runs eagerly, not as a CUDA graph: {reason}.")

    def _discard_recording(self) -> None:
        self._recording = self._guard = self._layout = None
        self._equal_step_count = 0


def _get_host_rng_states(device: torch.device) -> Any:
    _, numpy_keys, numpy_position, *_ = np.random.get_state()  # noqa: NPY002
    torch_state = None if device.type == "cpu" else torch.get_rng_state().tolist()
    return torch_state, random.getstate(), numpy_keys.tobytes(), numpy_position
