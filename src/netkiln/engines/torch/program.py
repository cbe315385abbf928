"""A graph as a list of torch calls, for one shape of input.

All that depends on attributes, shapes and constants is settled here, so running never reads a tensor back to the host.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir
import torch

from netkiln.engines.torch.activations import activation_ending_in
from netkiln.engines.torch.layer import CannotRun, Function, Layer, as_tensor, with_gradient_of
from netkiln.engines.torch.operators import OPERATORS
from netkiln.engines.torch.weights import Weight
from netkiln.model.graph import ancestors, constant_of, name_of, shape_of
from netkiln.ops import operator_of
from netkiln.passes.cut import refuse_unsupported
from netkiln.passes.editor import is_used, values_of


@dataclass(frozen=True)
class Mode:
    shapes: tuple[tuple[int, ...], ...]
    device: torch.device
    training: bool
    frozen: frozenset[str]
    # Whether the caller sees every tensor, and not only the outputs.
    traced: bool
    # Whether FP16 tensors are stored as halves, and not as float32 that is rounded to them.
    halves: bool = False


@dataclass(frozen=True)
class _Step:
    node: ir.Node
    function: Function
    # "" where the node leaves one out.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # The tensors that no later step reads.
    released: tuple[str, ...]


class Program:
    def __init__(self, graph: ir.Graph, outputs: Sequence[str], weights: Sequence[Weight], mode: Mode, samples: int):
        values = {name_of(value): value for value in values_of(graph) if value.name}
        wanted = {values[name] for name in outputs}
        nodes = list(filter(ancestors(wanted).__contains__, graph))
        learned = {weight.name: weight for weight in weights}
        exposed = set(values.values()) if mode.traced else wanted
        joined = {node: found for node in nodes if (found := activation_ending_in(node, exposed))}
        inner = {node for match, _ in joined.values() for node in match.nodes[:-1]}
        inputs = {node: node.inputs for node in nodes if node not in inner}
        inputs |= {node: (match.values["x"],) for node, (match, _) in joined.items()}
        last_readers = {value: node for node, values in inputs.items() for value in values}
        stacked = set(graph.inputs)
        self.steps: list[_Step] = []
        refused = {}
        for node, read in inputs.items():
            weight = learned.get(_names(node.inputs)[0]) if node.inputs else None
            training = mode.training and node.name not in mode.frozen
            layer = Layer(node, mode.device, samples, training, exposed, weight.integers if weight else None)
            try:
                function = joined[node][1] if node in joined else _function(layer, stacked, mode.halves)
            except CannotRun as reason:
                refused[node] = str(reason)
                continue
            if stacked.intersection(read):
                stacked.update(node.outputs)
            done = {value for value in read if value and last_readers[value] is node and value not in wanted}
            self.steps.append(_Step(node, function, _names(read), _names(node.outputs), _names([*done])))
        if refused:
            refuse_unsupported(graph, refused, graph.name or "the model")
        self._constants = {
            name_of(value): as_tensor(array, halves=mode.halves).to(mode.device)
            for value in (*last_readers, *wanted)
            if value is not None and value.name not in learned and (array := constant_of(value)) is not None
        }

    def run(
        self, live: dict[str, torch.Tensor], replace: Mapping[str, torch.Tensor]
    ) -> Iterator[tuple[ir.Node, str, torch.Tensor]]:
        """Yields each tensor as it is computed. `live` holds the inputs and weights, and at the end the outputs."""
        live |= self._constants
        for step in self.steps:
            results = step.function(*map(live.get, step.inputs))
            for name in step.released:
                del live[name]
            for name, tensor in zip(step.outputs, _listed(results), strict=False):
                if name:
                    yield step.node, name, tensor
                    live[name] = replace.get(name, tensor)


def _function(layer: Layer, stacked: Collection[ir.Value], halves: bool) -> Function:
    node = layer.node
    if node.op_type not in OPERATORS:
        raise CannotRun("the torch engine has no function for it")
    if node.op_type == "BatchNormalization" and any(map(is_used, node.outputs[1:])):
        raise CannotRun("only its first output is computed")
    function = _batched(layer, stacked)
    if halves and operator_of(node).fp16 == "widened":
        function = _widened(function)
    if node.outputs[0].dtype != ir.DataType.FLOAT16:
        return function
    if halves:
        return lambda *operands: [y.half() if y.is_floating_point() else y for y in _listed(function(*operands))]

    def rounded(*operands: torch.Tensor) -> list[torch.Tensor]:
        results = _listed(function(*operands))
        return [with_gradient_of(y, y.half().float()) if y.is_floating_point() else y for y in results]

    return rounded


def _widened(function: Function) -> Function:
    return lambda *operands: function(*(x.float() if x is not None and x.dtype == torch.half else x for x in operands))


def _listed(results: torch.Tensor) -> Sequence[torch.Tensor]:
    return (results,) if isinstance(results, torch.Tensor) else tuple(results)


def _names(values: Sequence[ir.Value | None]) -> tuple[str, ...]:
    return tuple((value and value.name) or "" for value in values)


def _batched(layer: Layer, stacked: Collection[ir.Value]) -> Function:
    """The layer's function, for many samples. `stacked` are the values that differ between them.

    Most layers keep the first axis apart and so run as they are. The others are mapped over the samples.
    """
    node, samples = layer.node, layer.samples
    operator = OPERATORS[node.op_type]
    varies = [value in stacked for value in node.inputs]
    record = operator_of(node)
    if samples > 1 and any(varies) and record.batches(node, varies) and 0 not in record.axes(node):
        return operator(layer)
    single = operator(dataclasses.replace(layer, samples=1))
    if samples == 1 or not any(varies):
        return single
    mapped = torch.vmap(single, tuple(0 if flag else None for flag in varies), randomness="different")
    shapes = [(samples, *shape_of(value)) if flag else None for value, flag in zip(node.inputs, varies, strict=True)]

    def run(*operands: torch.Tensor) -> list[torch.Tensor]:
        results = mapped(*(x.reshape(shape) if shape else x for x, shape in zip(operands, shapes, strict=True)))
        # Copied, because a later layer may write in place.
        return [part.flatten(0, min(1, part.ndim - 1)).clone() for part in _listed(results)]

    return run
