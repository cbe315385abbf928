"""The Model at each size of a build."""

from collections import Counter
from collections.abc import Sequence

from netkiln.engines.choose import require_weights
from netkiln.errors import ModelError, UsageError
from netkiln.formats.onnx.nms import without_nms
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.graph import MISSING, constant_of, dtype_of, shape_of
from netkiln.passes.seed import SEEDED
from netkiln.passes.size import FIXED_SIZE, checked_size, set_size, size_text

# A size as `load` takes it, or the network as loaded at that size.
SizeSource = Sequence[int] | int | Model


def at_sizes(model: Model, sizes: Sequence[SizeSource] | None) -> list[Model]:
    """Without `sizes`, the model as it is."""
    if sizes is None:
        return [model]
    if isinstance(sizes, str) or not isinstance(sizes, Sequence) or not sizes:
        raise UsageError(f"{Keyword('sizes', sizes)} is not a list of sizes", "An example is [(320, 320), (640, 480)].")
    if len(sizes) == 2 and all(isinstance(size, int) for size in sizes) and isinstance(sizes, tuple):
        raise UsageError(
            f"{Keyword('sizes', sizes)} may be one size or two",
            f"Write [{sizes}] for one, and {list(sizes)} for two square ones.",
        )
    models = [_loaded_again(model, size) if isinstance(size, Model) else _resized(model, size) for size in sizes]
    label, count = Counter(map(label_of, models)).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{Keyword('sizes')} has {label} more than once")
    return models


def label_of(model: Model) -> str:
    """As in 640x480."""
    return size_text(model.size) if model.size else ""


def _resized(model: Model, given: Sequence[int] | int) -> Model:
    size = checked_size(given)
    if size is None:
        raise UsageError(f"{Keyword('sizes')} holds None, which is not a size")
    if FIXED_SIZE in model.graph.metadata_props and model.size not in (None, size):
        raise ModelError(
            f"{model.name} was fixed at {label_of(model)} when it was loaded, and cannot run at {size_text(size)}",
            f"Load the original network with {Keyword('size', size)} too, and put that Model in {Keyword('sizes')}.",
        )
    return set_size(model, size)


def _loaded_again(model: Model, other: Model) -> Model:
    """Its layers that lack weights get the model's, since seeding or measuring them again would give others."""

    def interface(side: Model) -> object:
        ports = [dtype_of(value) for value in (*side.graph.inputs, *side.graph.outputs)]
        return ports, len(side.graph.inputs), side.card.task, side.card.labels, side.card.preprocessing

    other = without_nms(other)
    if other.size is None or interface(other) != interface(model):
        raise UsageError(
            f"{other.name} in {Keyword('sizes')} is not {model.name} at another size",
            "Load each from the same file, with the same options but for the size.",
        )
    other, layers = other.copy(), {node.name: node for node in model.graph}
    for node in other.graph:
        if node.name in layers and MISSING in node.metadata_props:
            del node.metadata_props[MISSING]
            for value, known in zip(node.inputs, layers[node.name].inputs, strict=False):
                if value is None or known is None or constant_of(value) is None:
                    continue
                if shape_of(value) != shape_of(known):
                    raise ModelError(
                        f"layer {node.name} needs other weights at {label_of(other)} than at {label_of(model)}",
                        "Build each size by itself.",
                    )
                value.const_value = known.const_value
    if SEEDED in model.graph.metadata_props:
        other.graph.metadata_props[SEEDED] = model.graph.metadata_props[SEEDED]
    require_weights(other)
    return other
