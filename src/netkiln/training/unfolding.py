"""Gives batch norm back to a network whose exporter folded it, for the time of training.

Without it, the rates at which a deep network learns and at which it is wrecked lie within a factor of four.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir
import torch

from netkiln.data.datasets import Sample
from netkiln.data.datasets.splits import spread
from netkiln.engines.torch import TorchNetwork
from netkiln.model import Model
from netkiln.model.graph import FROZEN, Array, attribute, constant_of, input_of, name_of, set_constant, shape_of
from netkiln.ops import NORMALISATIONS
from netkiln.passes.editor import Editor, remove_dead
from netkiln.tasks.samples import prepare_image

# Node metadata of the batch norms that are added. No saved Model has it.
_UNFOLDED = "netkiln.unfolded"
_PHOTOS = 12
# Of a layer's mean variance. It keeps the noise of a dead channel small.
_EPSILON = 1e-3


def unfolded(model: Model, ends: Sequence[str], samples: Sequence[Sample], frozen: Collection[str]) -> Model:
    """The same function, with a batch norm after each float convolution before `ends` that has none.

    Its scale and shift are the deviation and mean on these photos, so it starts by changing next to nothing.
    """
    model = model.copy()
    wanted = {name_of(node.outputs[0]): node for node in model.graph if _lacks_norm(node, ends)}
    editor = Editor(model.graph)
    for name, (mean, variance) in _statistics(model, ends, wanted, samples).items():
        # A power of two, so that a resumed run finds the same one, however its sums are rounded.
        conv, epsilon = wanted[name], 2.0 ** round(math.log2(_EPSILON * float(variance.mean()) + 1e-12))
        mean, variance = mean.astype(np.float32), variance.astype(np.float32)
        arrays = {"scale": np.sqrt(variance + epsilon), "shift": mean, "mean": mean, "variance": variance}
        constants = [editor.constant(f"{conv.name}.{role}", array) for role, array in arrays.items()]
        norm = editor.node("BatchNormalization", [None, *constants], f"{conv.name}.norm", epsilon=epsilon)
        norm.metadata_props.update(
            {_UNFOLDED: ""} | ({FROZEN: "true"} if conv.name in frozen or FROZEN in conv.metadata_props else {})
        )
        source, normalised = conv.outputs[0], norm.outputs[0]
        normalised.type, normalised.shape = source.type, source.shape
        model.graph.insert_after(conv, norm)
        editor.take_over(source, normalised)
        norm.replace_input_with(0, source)
    return model


def refolded(model: Model) -> Model:
    """The inverse of `unfolded`: the graph as it was, with what the batch norms have learned in its weights."""
    model = model.copy()
    editor = Editor(model.graph)
    for norm in [node for node in model.graph if _UNFOLDED in node.metadata_props]:
        (conv,), source = norm.predecessors(), norm.inputs[0]
        assert source is not None
        scale, shift, mean, variance = (np.asarray(constant_of(value)) for value in norm.inputs[1:])
        gain, bias = scale / np.sqrt(variance + attribute(norm, "epsilon")), constant_of(input_of(conv, 2))
        set_constant(conv.inputs[1], np.asarray(constant_of(conv.inputs[1])) * gain[:, None, None, None])
        set_constant(conv.inputs[2], bias * gain + (shift - mean * gain))
        editor.take_over(norm.outputs[0], source)
    remove_dead(model.graph)
    return model


def _lacks_norm(node: ir.Node, ends: Sequence[str]) -> bool:
    """Folding leaves a bias. A map of one position, as in squeeze-and-excite, has too few values for statistics."""
    output = node.outputs[0]
    if node.op_type != "Conv" or output.name in ends or output.dtype != ir.DataType.FLOAT:
        return False
    weights = node.inputs[1], input_of(node, 2)
    has_own = all(value and value.const_value is not None and len(value.uses()) == 1 for value in weights)
    is_followed = any(reader.op_type in NORMALISATIONS for reader in output.consumers())
    return has_own and not is_followed and len(shape_of(output)) == 4 and max(shape_of(output)[2:]) > 1


def _statistics(
    model: Model, ends: Sequence[str], names: Collection[str], samples: Sequence[Sample]
) -> dict[str, tuple[Array, Array]]:
    """The mean and variance of each channel of those tensors that `ends` depend on."""
    if not names:
        return {}
    network, seen = TorchNetwork(model, ends).eval().requires_grad_(False), dict[str, list[torch.Tensor]]()
    for photo in filter(None, (sample.read_photo()[0] for sample in spread(samples, _PHOTOS))):
        for _, name, tensor in network.layers(torch.from_numpy(prepare_image(photo, model)[0])):
            if name in names:
                seen.setdefault(name, []).append(torch.stack(torch.var_mean(tensor, (0, 2, 3), correction=0)))
    parts = {name: torch.stack(each, 1).double().numpy() for name, each in seen.items()}
    return {name: (means.mean(0), variances.mean(0) + means.var(0)) for name, (variances, means) in parts.items()}
