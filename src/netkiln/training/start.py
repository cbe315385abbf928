"""The weights that a run starts from: trained ones by layer name, and fresh ones for the rest."""

import json

import numpy as np
import onnx_ir as ir

from netkiln.errors import ModelError
from netkiln.model import Model
from netkiln.model.graph import MISSING, constant_of, input_of, name_of, set_constant, shape_of
from netkiln.ops import PRODUCTS
from netkiln.ops.weights import parameters_of, real_values
from netkiln.passes.seed import SEEDED, seed_missing
from netkiln.tasks import task_type
from netkiln.text import counted, some

# A new head starts quiet, so that its first errors do not tear at the trained layers before it.
_HEAD_GAIN = 0.1


def weighted_layers(model: Model) -> list[ir.Node]:
    return [node for node in model.graph if parameters_of(node) or MISSING in node.metadata_props]


def require_finite(model: Model, origin: str) -> None:
    """Raises if a layer's weights or statistics, which came from `origin`, hold NaN or infinity."""
    for node in weighted_layers(model):
        for value in parameters_of(node):
            array = np.asarray(real_values(value))
            # Attention is masked by adding minus infinity.
            if count := int((np.isnan(array) if node.op_type == "Add" else ~np.isfinite(array)).sum()):
                kind = "NaN" if np.isnan(array).any() else "infinity"
                raise ModelError(
                    f"{origin} has {kind} in layer {node.name}: {count:,} of the {array.size:,} values of {value.name}",
                    "Nothing was trained. The run that wrote these weights had diverged, or the file is damaged. "
                    "Start from an earlier snapshot.",
                )


def without_seeded(model: Model) -> Model:
    """Marks every layer as missing if all its weights were seeded: those are made for timing, not for learning."""
    seeded = json.loads(model.graph.metadata_props.get(SEEDED, "{}")).get("layers", 0)
    learned = (*PRODUCTS, "BatchNormalization")
    if not seeded or seeded < sum(node.op_type in learned for node in model.graph):
        return model
    model = model.copy()
    for node in weighted_layers(model):
        if node.op_type in learned:
            node.metadata_props[MISSING] = "weights"
    return model


def take_weights(model: Model, donor: Model, origin: str) -> tuple[Model, list[str]]:
    """A copy with the donor's weights wherever a layer has the same name and shapes, and what was passed over."""
    # Imported here because `train` needs this module before it knows that torch is installed.
    from netkiln.engines.torch.weights import separate_constants

    model = model.copy()
    separate_constants(model.graph)
    offered = {name_of(node): node for node in weighted_layers(donor) if donor.missing.get(name_of(node)) != "weights"}
    loaded, misfits, absent = 0, [], []
    for node in weighted_layers(model):
        if (source := offered.pop(name_of(node), None)) is None:
            absent.append(name_of(node))
            continue
        own, theirs = parameters_of(node), parameters_of(source)
        stored = all(constant_of(value) is not None for value in (*own, *theirs))
        if not stored or source.op_type != node.op_type or [*map(shape_of, own)] != [*map(shape_of, theirs)]:
            misfits.append(name_of(node))
            continue
        for value, other in zip(own, theirs, strict=True):
            set_constant(value, np.asarray(constant_of(other)))
        node.metadata_props.pop(MISSING, None)
        loaded += 1
    if not loaded:
        raise ModelError(
            f"{origin} has no layer with the name and shape of one in {model.name}",
            "Weights are matched by layer name; `netkiln inspect` lists the layers of each.",
        )
    skipped = {"Their shapes differ": misfits, "It lacks them": absent, f"{model.name} lacks them": list(offered)}
    notices = [f"Not loaded from {origin}: {some(names)}. {why}." for why, names in skipped.items() if names]
    return model, [f"Loaded {counted(loaded, 'layer')} from {origin}.", *notices]


def initialised(model: Model, seed: int) -> Model:
    """A copy in which each new layer gives outputs of unit variance, and a new batch norm neither scales nor shifts."""
    new = {name for name, lacks in model.missing.items() if lacks == "weights"}
    model = model.copy()
    for node in model.graph:
        if node.name in new and node.op_type == "BatchNormalization":
            set_constant(node.inputs[1], np.ones(shape_of(node.inputs[1])))
            set_constant(node.inputs[2], np.zeros(shape_of(node.inputs[2])))
            node.metadata_props[MISSING] = "statistics"
    model = seed_missing(model, seed)
    head = next((node for node in reversed(model.graph) if node.op_type in PRODUCTS), None)
    if head is not None and head.name in new and task_type(model).gives_class_scores:
        for value in (head.inputs[1], input_of(head, 2)):
            if (array := constant_of(value)) is not None:
                set_constant(value, array * _HEAD_GAIN)
    return model
