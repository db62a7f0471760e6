"""Emulates a CUDA graph on the CPU: it replays operators on fixed tensors, without Python."""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lightning_pcaug.ops import native, norms

aten = torch.ops.aten


def requires_host_sync(operator, arguments):
    """Return whether this call reads a tensor's values on the host, or copies them from it."""
    if operator.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    if operator is aten.lift_fresh.default:
        return arguments[0].ndim > 0
    return bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
    )


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.sync_operators = [], []
        self._launches = mock.patch.object(norms, "launch", self._launch)

    def __enter__(self):
        self._launches.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._launches.stop()
        return super().__exit__(*error)

    def _launch(self, *args):
        """Record a norm kernel, which bypasses the dispatcher but is part of a graph."""
        native.launch(*args)
        self.calls.append((native.launch, *alias_tensors((args, {}, None))))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if requires_host_sync(operator, args):
            self.sync_operators.append(str(operator))
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        if not is_view and operator.namespace != "profiler":
            self.calls.append((operator, *alias_tensors((args, kwargs or {}, result))))
        return result


def alias_tensors(values):
    """Return tensors with the same storage, whose shapes later in-place calls cannot change."""
    with torch._C._DisableTorchDispatch():
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.data, values)


class EmulatedGraph:
    def __init__(self, device):
        self.recorder, self.has_just_run = None, False

    @staticmethod
    def supports_device(device):
        return True

    def run(self, step):
        return step()

    def run_detecting_sync(self, step):
        with OperatorRecorder() as recorder:
            return step(), next(iter(recorder.sync_operators), None)

    def record(self, step):
        with OperatorRecorder() as self.recorder:
            result = step()
        assert self.recorder.sync_operators == []
        self.has_just_run = True  # unlike a real recording, this one executes the operators
        return result

    def replay(self):
        if self.has_just_run:
            self.has_just_run = False
            return
        for operator, args, kwargs, recorded in self.recorder.calls:
            replayed = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(replayed), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
