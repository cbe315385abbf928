"""The axes that each operator works along, and which of its inputs may hold several samples."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from netkiln.model.graph import attribute, constant_of, input_of, shape_of


def none(node: ir.Node) -> Sequence[int]:
    return ()


def every(node: ir.Node) -> Sequence[int]:
    return range(len(shape_of(node.inputs[0])))


def starting_at(first: int) -> Callable[[ir.Node], Sequence[int]]:
    return lambda node: every(node)[first:]


def spatial(node: ir.Node) -> Sequence[int]:
    return every(node)[2:]


def one(default: int) -> Callable[[ir.Node], Sequence[int]]:
    return lambda node: [every(node)[attribute(node, "axis", default)]]


def summed(node: ir.Node) -> Sequence[int]:
    return [0] if attribute(node, "transA") else every(node)[-1:]


def scaled(node: ir.Node) -> Sequence[int]:
    return () if shape_of(node.inputs[1]) in ((), (1,)) else one(1)(node)


def reduced(node: ir.Node) -> Sequence[int]:
    given = constant_of(input_of(node, 1))
    axes = [] if given is None else sorted({every(node)[axis] for axis in given.ravel()})
    return axes if axes or attribute(node, "noop_with_empty_axes") else every(node)


def running(node: ir.Node) -> Sequence[int]:
    axis = constant_of(node.inputs[1])
    return every(node) if axis is None else [every(node)[axis.item()]]


def permutation(node: ir.Node) -> tuple[int, ...]:
    return tuple(attribute(node, "perm") or every(node)[::-1])


def permuted(node: ir.Node) -> Sequence[int]:
    return [axis for axis, source in enumerate(permutation(node)) if axis != source]


def sliced(node: ir.Node) -> Sequence[int]:
    steps, before, after = constant_of(input_of(node, 4)), shape_of(node.inputs[0]), shape_of(node.outputs[0])
    return [axis for axis in every(node) if before[axis] != after[axis] or (steps is not None and steps.min() < 0)]


def padded(node: ir.Node) -> dict[int, tuple[int, int]]:
    """What a Pad adds before and after each axis that it changes. Computed pads may change any."""
    pads, axes = constant_of(node.inputs[1]), constant_of(input_of(node, 3))
    if pads is None:
        return dict.fromkeys(every(node), (0, 0))
    sides = zip(every(node) if axes is None else axes, *pads.reshape(2, -1).tolist(), strict=False)
    return {every(node)[axis]: (before, after) for axis, before, after in sides if before or after}


def first_varies(node: ir.Node, varies: Sequence[bool]) -> bool:
    return not any(varies[1:])


def broadcasts(node: ir.Node, varies: Sequence[bool], start: int = 0) -> bool:
    """Whether the inputs that vary have the output's first axis, and the others do not reach along it."""
    output = shape_of(node.outputs[0])
    operands = [(shape_of(value), flag) for value, flag in zip(node.inputs, varies, strict=True) if value]
    return all(
        len(shape) == len(output) and shape[:1] == output[:1] if flag else len(shape) < len(output) or shape[:1] <= (1,)
        for shape, flag in operands[start:]
    )


def matmul_batches(node: ir.Node, varies: Sequence[bool]) -> bool:
    ranks = [len(shape_of(value)) for value in node.inputs]
    return min(ranks) > 1 and max(ranks) > 2 and broadcasts(node, varies)
