"""The state that Caffe starts training from: fillers for the blobs that no caffemodel gave."""

import math
from collections.abc import Collection

import numpy as np

from netkiln.errors import UnsupportedError
from netkiln.formats.caffe.layer import Layer, Shape
from netkiln.formats.caffe.layers.linear import bilinear
from netkiln.formats.caffe.schema import Message, choice
from netkiln.formats.caffe.training.phase import Phase
from netkiln.model.graph import FROZEN, MISSING, Array, set_constant, set_multipliers, shape_of

_LINEAR = {"weight": "weight_filler", "bias": "bias_filler"}
# By layer type: its settings, and the filler of each blob. Any other type with blobs is a convolution.
_FILLERS = {
    "InnerProduct": ("inner_product_param", _LINEAR),
    "BN": ("bn_param", {"scale": "scale_filler", "shift": "shift_filler"}),
    "Scale": ("scale_param", {"scale": "filler", "shift": "bias_filler"}),
    "Bias": ("bias_param", {"shift": "filler"}),
    "PReLU": ("prelu_param", {"slope": "filler"}),
    "Normalize": ("norm_param", {"scale": "scale_filler"}),
}


def start_layers(layers: Collection[Layer], phase: Phase, seed: int) -> None:
    """Fills the blobs in place. One without a filler keeps its placeholder: Caffe's zeros would never learn."""
    random = np.random.default_rng(seed)
    fixed = {layer.name for layer in phase.layers if layer.batch_norm_param.use_global_stats}
    for layer in layers:
        section, fields = _FILLERS.get(layer.spec.type, ("convolution_param", _LINEAR))
        settings = getattr(layer.message, section)
        for blob, value in layer.stored:
            if layer.marks and blob.role in fields and settings.HasField(fields[blob.role]):
                array = _filled(layer, getattr(settings, fields[blob.role]), blob.shape, random)
                set_constant(value, array.reshape(shape_of(value)))
        if layer.spec.type == "BatchNorm":
            _hold_batch_norm(layer, keeps_statistics=layer.message.name in fixed and not layer.marks)
    started = {layer.spec.name for layer in layers if layer.stored}
    for graph in {layer.builder.graph for layer in layers}:
        for node in graph:
            if node.name in started:
                node.metadata_props.pop(MISSING, None)


def _hold_batch_norm(layer: Layer, *, keeps_statistics: bool) -> None:
    """The node has a scale and a shift whether or not a Scale layer gave it any."""
    (node,) = layer.stored[0][1].consumers()
    for index in range(1 + (len(layer.partner.stored) if layer.partner else 0), 3):
        set_multipliers(node, index, 0, 0)
    if keeps_statistics:
        node.metadata_props[FROZEN] = "statistics"


def _filled(layer: Layer, filler: Message, shape: Shape, random: np.random.Generator) -> Array:
    fans = [math.prod(shape) / size for size in (*shape, 1)[:2]]
    fan = {"FAN_IN": fans[0], "FAN_OUT": fans[1], "AVERAGE": sum(fans) / 2}[choice(filler, "variance_norm")]
    match filler.type:
        case "constant":
            return np.full(shape, filler.value)
        case "uniform":
            return np.asarray(filler.min + (filler.max - filler.min) * random.random(shape))
        case "gaussian":
            values = filler.mean + filler.std * random.standard_normal(shape, np.float32)
            return np.asarray(
                values * (random.random(shape) < filler.sparse / shape[0]) if filler.sparse >= 0 else values
            )
        case "xavier":
            return (2 * random.random(shape, np.float32) - 1) * math.sqrt(3 / fan)
        case "msra":
            return random.standard_normal(shape, np.float32) * math.sqrt(2 / fan)
        case "positive_unitball":
            rows = random.random((shape[0], math.prod(shape[1:])))
            return np.asarray(rows / rows.sum(axis=1, keepdims=True))
        case "bilinear" if len(shape) == 4:
            return np.broadcast_to(bilinear(*shape[2:]), shape)
    raise layer.spec.error(f"has the filler {filler.type}, which is not supported", kind=UnsupportedError)
