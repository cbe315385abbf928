"""Changes the width and height that a Model works at."""

import operator
from collections.abc import Callable, Sequence

import onnx_ir as ir

from netkiln.errors import ModelError, UsageError, warn
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import input_of, name_of, shape_of
from netkiln.ops import infer_shapes
from netkiln.ops.shapes import ShapeError
from netkiln.passes.editor import Editor
from netkiln.passes.idioms import forget_size, refit

Size = tuple[int, int]

# Graph metadata: arithmetic on the input's size was folded into constants, which hold at that size alone.
FIXED_SIZE = "netkiln.fixed_size"

_STRIDES = (2, 4, 8, 16, 32, 64, 128)


def set_size(model: Model, size: Size, origin: str | None = None) -> Model:
    """The Model at (width, height). Every image input of the first one's size changes with it."""
    origin = origin or model.name
    own = model.size
    if own is None:
        raise UsageError(f"{origin} has no image input, so {Keyword('size')} does not apply")
    if size == own:
        return model
    if FIXED_SIZE in model.graph.metadata_props:
        raise ModelError(
            f"{origin} was fixed at {size_text(own)} when it was first loaded, and cannot run at {size_text(size)}",
            f"Load the original network with {Keyword('size', size)}.",
        )

    def resized(to: Size) -> Model:
        copy = model.copy()
        for value in copy.graph.inputs:
            if shape_of(value)[2:] == own[::-1]:
                value.shape = ir.Shape([*shape_of(value)[:2], to[1], to[0]])
        forget_size(copy.graph)
        editor = Editor(copy.graph)
        for node in copy.graph:
            refit(editor, node)
            infer_shapes(node)
        require_same_batch(model.graph, copy.graph)
        return copy

    try:
        result = resized(size)
    except ShapeError as cause:
        raise size_error(origin, cause, size, own, resized) from cause
    warn_of_fixed_resizes(model.graph, result.graph, origin)
    return result


def checked_size(size: Sequence[int] | int | None) -> Size | None:
    if size is None:
        return None
    try:
        width, height = map(operator.index, (size, size) if isinstance(size, int) else size)
    except (TypeError, ValueError):
        width = height = 0
    if min(width, height) < 1:
        raise UsageError(f"size={size!r} is not a size", "Give (width, height) as two positive integers.")
    return width, height


def size_text(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def require_same_batch(before: ir.Graph, after: ir.Graph) -> None:
    """Catches a Reshape to (-1, n) that turns a larger image into several samples."""
    for old, new in zip(before.outputs, after.outputs, strict=True):
        if shape_of(old)[:1] == (1,) != shape_of(new)[:1] and (node := new.producer()):
            raise ShapeError(node, "a reshape before it has spread one image over several samples")


def warn_of_fixed_resizes(before: ir.Graph, after: ir.Graph, origin: str) -> None:
    """Names each Resize whose input has changed with the size, and whose output has not."""

    def resizes(graph: ir.Graph) -> dict[str, tuple[tuple[int, ...], tuple[int, ...]]]:
        sized = (node for node in graph if node.op_type == "Resize" and input_of(node, 3) is not None)
        return {name_of(node): (shape_of(node.inputs[0]), shape_of(node.outputs[0])) for node in sized}

    old, new = resizes(before), resizes(after)
    fixed = [name for name in new if name in old and old[name][0] != new[name][0] and old[name][1] == new[name][1]]
    if fixed:
        names = ", ".join(fixed)
        warn(f"{origin}: these layers resize to a fixed size, which {Keyword('size')} does not change: {names}")


def size_error(
    origin: str, cause: ShapeError, size: Size, own: Size | None, attempt: Callable[[Size], object]
) -> ModelError:
    """The error for a size that does not fit, with the nearest ones at which `attempt` raises no ShapeError."""

    def works(candidate: Size) -> bool:
        try:
            attempt(candidate)
        except ShapeError:
            return False
        return True

    nearest = [next(filter(works, _candidates(size, own, direction)), None) for direction in (-1, 1)]
    found = [size_text(candidate) for candidate in nearest if candidate]
    if len(found) == 2:
        advice = f"The nearest sizes that work are {found[0]} and {found[1]}."
    elif found:
        advice = f"The nearest size that works is {found[0]}."
    else:
        advice = "No size near it works."
    if own and own != size and own not in nearest:
        advice += f" Its own size is {size_text(own)}."
    return ModelError(f"{origin} cannot run at {size_text(size)}: {cause}", advice)


def _candidates(size: Size, own: Size | None, direction: int) -> list[Size]:
    """Sizes on one side of `size`, nearest first, that are whole strides away from 0, 1 or the network's own size."""
    found = set()
    for stride in _STRIDES:
        for anchor in {(0, 0), (1, 1), own or (0, 0)}:
            width, height = (n + direction * (direction * (a - n) % stride) for n, a in zip(size, anchor, strict=True))
            if min(width, height) > 0:
                found.add((width, height))
    return sorted(found - {size}, key=lambda near: (abs(near[0] - size[0]) + abs(near[1] - size[1]), near))
