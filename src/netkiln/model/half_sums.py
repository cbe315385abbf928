"""Which layers of an FP16 Model may keep their sums in FP16, on a CPU that has such arithmetic."""

import math
from enum import IntEnum

import onnx_ir as ir

# Node metadata: the name of a HalfSums, in lower case. It holds for the weights and scales that it was measured with.
HALF_SUMS = "netkiln.half_sums"
# The positive one of each pair of Winograd's points, by their number. Halves hold each power of them that is needed.
WINOGRAD_PAIRS: dict[int, tuple[float, ...]] = {4: (1.0,), 6: (0.625, 1.5)}


class HalfSums(IntEnum):
    """Each allows those before it too."""

    NONE = 0
    SHORT = 1
    DIRECT = 2
    WINOGRAD = 3


def longest_sum(allowed: HalfSums, steps: int) -> int:
    """The most steps in one partial sum of a direct product. The error is least at about the root of all its steps."""
    return 160 if allowed > HalfSums.SHORT else 16 * max(1, round(math.sqrt(steps) / 16))


def half_sums_of(node: ir.Node) -> HalfSums:
    """A word that this release does not know allows nothing."""
    if node.outputs[0].dtype != ir.DataType.FLOAT16:
        return HalfSums.NONE
    return HalfSums.__members__.get(node.metadata_props.get(HALF_SUMS, "").upper(), HalfSums.NONE)


def set_half_sums(node: ir.Node, allowed: HalfSums) -> None:
    node.metadata_props.pop(HALF_SUMS, None)
    if allowed:
        node.metadata_props[HALF_SUMS] = allowed.name.lower()


def half_sums_in(graph: ir.Graph) -> dict[ir.Node, HalfSums]:
    return {node: allowed for node in graph if (allowed := half_sums_of(node))}
