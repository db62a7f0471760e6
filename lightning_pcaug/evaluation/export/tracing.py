"""Traces a module's `forward` to a program of torch operators."""

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule

from lightning_pcaug.protocol import extract_logits

OPERATOR_NAMESPACE = "lightning_pcaug"


class LogitsNetwork(nn.Module):
    """Gives a module's inputs their exported names, and returns only its logits."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, points: Tensor, category: Tensor | None = None) -> Tensor:
        inputs = () if category is None else (category,)
        return extract_logits(self.module(points.clone(), *inputs))


def trace_network(network: LogitsNetwork, *inputs: Tensor) -> ExportedProgram:
    """Return `network` as a program with a dynamic batch size, without its unused weights."""
    copies = tuple(tensor.clone() for tensor in inputs)
    dynamic_shapes = ({0: Dim("batch")},) * len(inputs)
    try:
        program = torch.export.export(network, copies, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:  # Tracing user code can raise any exception.
        raise ValueError(
            "torch.export cannot trace this forward with a dynamic batch size. Common causes are "
            "len(x) for x.shape[0], NumPy, and an `if` on a tensor's values or on the batch size. "
            f"Torch's error: {error}"
        ) from error
    _remove_unused_weights(program)
    graphs = (m.graph for m in program.graph_module.modules() if isinstance(m, GraphModule))
    for node in (node for graph in graphs for node in graph.nodes):
        if getattr(node.target, "namespace", None) == OPERATOR_NAMESPACE:
            raise ValueError(
                f"forward calls {node.target}, which runs only with this package installed"
            )
        # The stack trace would disclose the author's directories and source lines.
        node.meta.pop("stack_trace", None)
    return program


def _remove_unused_weights(program: ExportedProgram) -> None:
    """Remove tensors that `forward` does not read, such as a generator's or a replay buffer's."""
    program.graph.eliminate_dead_code()
    specs = program.graph_signature.input_specs
    inputs = program.graph.find_nodes(op="placeholder")
    for node, spec in list(zip(inputs, specs, strict=True)):
        if spec.kind != InputKind.USER_INPUT and not node.users:
            program.graph.erase_node(node)
            specs.remove(spec)
            for tensors in program.state_dict, program.constants:
                tensors.pop(spec.target, None)
    program.graph_module.recompile()
