"""The Recipes that netkiln uses where nobody gives one. docs/reference/recipes.md says what they were measured on."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from netkiln.model.anchored import training_of
from netkiln.model.graph import THINNED, name_of, shape_of
from netkiln.model.recipe import Augmentation, LayerRule, Loss, Optimizer, Recipe, Schedule, literal
from netkiln.ops import NORMALISATIONS
from netkiln.ops.weights import parameters_of, real_values
from netkiln.passes.cut import cut
from netkiln.passes.integer import is_quantized
from netkiln.training.objective import RecipeFacts
from netkiln.training.sizes import window_of_side, window_without_margins

EPOCHS = 30
_FEWEST_STEPS = 500
# Images no larger than this are digits and signs more often than photos, and a mirror changes what those mean.
_LARGEST_GLYPH = 48
# No trained layer's rate is more than this many times that of new layers.
_FASTEST = 3.0
# Under a new head alone, layers are frozen only in a network of this many parameters. At most this share ever is.
_LARGE_NETWORK, _STEM_SHARE = 5_000_000, 0.02
# Quantized weights are learned in units of 100 steps of their grid, so one moves by up to 0.01 of a step at a time.
_QUANTIZED_RATE = 1e-4
# At that rate, a 4-bit YOLOX-nano loses up to 0.1 of AP during the run, and only just wins it back.
_QUANTIZED_ANCHOR_FREE_RATE = 2e-5
_FOR_BOXES = Augmentation(
    flip=0.5, zoom=(0.8, 1.25), mosaic=0.5, calm=0.2, least_shown=0.3, hue=0.02, saturation=1.3, exposure=1.2
)


def length(images: int, batch: int) -> dict[str, int]:
    return {"steps": _FEWEST_STEPS} if EPOCHS * images < _FEWEST_STEPS * batch else {"epochs": EPOCHS}


def common(facts: RecipeFacts, *, batch: int, rate: float, pace: float = 0.01) -> Recipe:
    """AdamW with a short warm-up, falling to 0 at the end of the run.

    `rate` is that of new layers. A trained layer's rate is `pace` times the size of its weights.
    """
    quantized = is_quantized(facts.model)
    return Recipe(
        batch=min(batch, max(len(facts.data.train.samples), 2)),
        optimizer=Optimizer(kind="adamw", rate=_QUANTIZED_RATE if quantized else rate, momentum2=0.99, decay=0.02),
        schedule=Schedule(policy="poly", unit="run", power=0.9, warmup=0.05),
        layers=() if quantized else tuple(_paced(facts, pace / rate)),
    )


def with_optimizer(recipe: Recipe, asked: Optimizer, facts: RecipeFacts) -> Recipe:
    """A default Recipe for another kind of optimizer, to which AdamW's rates and decay would do harm."""
    if asked.kind == recipe.optimizer.kind:
        return recipe
    optimizer = recipe.optimizer.replace(kind=asked.kind, decay=1e-4)
    if asked.kind in ("sgd", "nesterov"):
        return recipe.replace(optimizer=optimizer.replace(rate=0.01 if facts.trained else 0.05), layers=())
    return recipe.replace(optimizer=optimizer)


def for_classifier(facts: RecipeFacts) -> Recipe:
    if max(facts.data.audit.median_size) <= _LARGEST_GLYPH:
        augment = Augmentation(zoom=(0.9, 1.1), rotate=8, shift=0.05)
    else:
        augment = Augmentation(flip=0.5, zoom=(0.9, 1.4), aspect=1.2, exposure=1.25, contrast=1.25)
    batch = 64 if facts.on_gpu else 16 if facts.trained else 32
    recipe = common(facts, batch=batch, rate=2e-3, pace=0.015)
    # In a short run, the moving averages still hold too much of the earlier data's statistics.
    if facts.trained and not is_quantized(facts.model):
        recipe = recipe.replace(statistics_images=4 * batch)
    return recipe.replace(augment=augment, loss=Loss(label_smoothing=0.05), freeze=_stem(facts, _LARGE_NETWORK))


def for_segmenter(facts: RecipeFacts) -> Recipe:
    model, has_new_decoder = facts.model, len(facts.new) > 2
    # A small encoder takes so many steps that each can show more context, and its decoder can learn faster.
    is_light = bool(facts.trained) and has_new_decoder and sum(map(_weight_count, model.graph)) < _LARGE_NETWORK
    crop = window_of_side(model, 512 if facts.on_gpu else 288 if is_light else 224)
    augment = Augmentation(flip=0.5, zoom=(0.8, 1.3), crop=crop, exposure=1.25, contrast=1.25)
    # A new decoder asks more of the trained layers than a new head does, and so does the loss of channels.
    pace = 0.02 if has_new_decoder else 0.01 if THINNED in model.graph.metadata_props else 0.005
    recipe = common(facts, batch=16 if facts.on_gpu else 6, rate=5e-3 if is_light else 2e-3, pace=pace)
    frozen = _stem(facts, 0 if is_light else _LARGE_NETWORK)
    return recipe.replace(augment=augment, loss=Loss(class_weights="log", fade=0.8, dice=1), freeze=frozen)


def for_anchor_free(facts: RecipeFacts, heads: Sequence[str]) -> Recipe:
    """`heads` are the tensors that the loss is taken of. The layers that give them learn as fast as new ones."""
    trunk = cut(facts.model, outputs=heads)
    last = {name_of(value.producer()) for value in trunk.graph.outputs}
    paced = dataclasses.replace(facts, trained=tuple(name for name in facts.trained if name not in last))
    recipe = common(paced, batch=32 if facts.on_gpu else 6, rate=4e-3, pace=0.025 if len(facts.new) > 2 else 0.01)
    rate = _QUANTIZED_ANCHOR_FREE_RATE if is_quantized(facts.model) else recipe.optimizer.rate
    return recipe.replace(
        optimizer=recipe.optimizer.replace(rate=rate, clip=10),
        augment=_FOR_BOXES.replace(crop=window_without_margins(trunk, facts.data)),
        freeze=_stem(facts),
        average=0 if is_quantized(facts.model) else 0.99,
    )


def for_anchored(facts: RecipeFacts) -> Recipe:
    """From the Model it takes only what its author knows about the data: mirrors, hues and frozen layers."""
    model = facts.model
    known, _ = training_of(model)
    names = {node.name for node in model.graph}
    # Dropout pays only over far more steps than fine-tuning takes.
    dropouts = [node.name for node in model.graph if node.op_type == "Dropout"]
    recipe = common(facts, batch=32 if facts.on_gpu else 8, rate=3e-3)
    # A network that has learned this data already keeps the gentler rates.
    if not is_quantized(model) and THINNED not in model.graph.metadata_props:
        recipe = recipe.replace(
            optimizer=Optimizer(kind="adamw", rate=3e-3, momentum2=0.99, decay=0.05),
            schedule=Schedule(policy="poly", unit="run", warmup=0.03),
            layers=(),
            average=0.995,
        )
    augment = _FOR_BOXES.replace(
        flip=_FOR_BOXES.flip if known.flip else 0, jitter=0.1, hue=min(known.hue, _FOR_BOXES.hue)
    )
    return recipe.replace(augment=augment, freeze=(*(name for name in known.freeze if name in names), *dropouts))


def _paced(facts: RecipeFacts, per_size: float) -> Iterator[LayerRule]:
    """Adam moves a weight by about the rate, whatever its size, and sizes differ a hundredfold between networks."""
    for node in facts.model.graph:
        if node.name in facts.trained and node.op_type not in NORMALISATIONS:
            weights = next(map(real_values, parameters_of(node)), None)
            if weights is not None and (size := float(np.sqrt(np.square(weights, dtype=float).mean()))) > 0:
                yield LayerRule(match=literal(name_of(node)), rate=float(f"{min(size * per_size, _FASTEST):.1g}"))


def _stem(facts: RecipeFacts, fewest_parameters: int = 0) -> tuple[str, ...]:
    """The first trained layers, which find edges whatever the task, and cost a CPU most to train."""
    model = facts.model
    layers = [(node, _weight_count(node)) for node in model.graph]
    total, stem = sum(count for _, count in layers), []
    must_learn = is_quantized(model) or THINNED in model.graph.metadata_props
    if facts.on_gpu or must_learn or total < fewest_parameters or model.size is None:
        return ()
    budget = _STEM_SHARE * total
    for node, count in layers:
        if count:
            shape, budget = shape_of(node.outputs[0]), budget - count
            # It ends where the maps get smaller than a quarter of the input.
            is_early = len(shape) == 4 and shape[3] > model.size[0] / 6
            if budget < 0 or not is_early or node.name not in facts.trained or node.name in model.missing:
                break
            stem.append(literal(name_of(node)))
    return tuple(stem)


def _weight_count(node: ir.Node) -> int:
    return sum(math.prod(shape_of(value)) for value in parameters_of(node))
