"""Notices a SegNet training snapshot under an INFERENCE prototxt.

Nothing in the blobs tells the two kinds apart, but Caffe saves each layer with its phase and mode. A file without those
can only be tried: true inference weights normalize, and so leave the first BN's output near 1, where a snapshot passes
the pixels' own range through.
"""

import math
from collections.abc import Iterable

import numpy as np

from netkiln.errors import ModelError, warn
from netkiln.formats.caffe.layer import Layer
from netkiln.formats.caffe.schema import choice
from netkiln.keywords import Keyword
from netkiln.model import Model, Preprocessing
from netkiln.model.graph import Array, constant_of
from netkiln.ops.evaluate import evaluate
from netkiln.tasks.samples import seeded_samples

# The root mean square above which the output counts as not normalized.
_LIMIT = 6.0
# A warning is not worth running layers that are larger than SegNet's first at 2048x1024.
_MOST_VALUES = 2**27


def _advice() -> str:
    return f"Give the train prototxt instead, with {Keyword('images')} to measure the statistics on."


def check_for_snapshot(model: Model, layers: Iterable[Layer]) -> None:
    first = next((layer for layer in layers if layer.spec.type == "BN"), None)
    if first is None or choice(first.message.bn_param, "bn_mode") != "INFERENCE":
        return
    if is_snapshot := first.weights.snapshots.get(first.message.name):
        raise ModelError(
            f"{first.weights.path} is a training snapshot, with no statistics for {first.spec.place} in INFERENCE mode",
            _advice(),
        )
    if is_snapshot is not None or model.missing:
        return
    shape, *others = model.input_shapes.values()
    if others or len(shape) != 4 or shape[1] not in (1, 3):
        return
    if any(math.prod(each) > _MOST_VALUES for each in (shape, first.shape)):
        return
    known = model.card.preprocessing
    card = model.card.replace(preprocessing=known or Preprocessing(channels="bgr" if shape[1] == 3 else "gray"))
    size = float(np.sqrt(np.mean(np.square(_output(model.with_card(card), first.spec.name), dtype=np.float64))))
    if size > _LIMIT:
        unless = "" if known else " If the network takes scaled pixels and not 0-255, this does not apply."
        warn(
            f"{first.weights.path} looks like a training snapshot, which gives nonsense under an INFERENCE prototxt: "
            f"{first.spec.place} gives values of about {size:.0f}, and not about 1. "
            f"{_advice()}{unless}"
        )


def _output(model: Model, layer: str) -> Array:
    """For a photo-like input."""
    live = dict(zip(model.graph.inputs, seeded_samples(model, 1, 0)[0].inputs, strict=True))
    for node in model.graph:
        results = evaluate(node, [live.get(value, constant_of(value)) if value else None for value in node.inputs])
        live.update(zip(node.outputs, results, strict=False))
        if node.name == layer:
            break
    return results[0]
