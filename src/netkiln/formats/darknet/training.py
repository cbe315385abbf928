"""A cfg's training settings as a Recipe, and snapshots as .cfg and .weights."""

from dataclasses import replace
from typing import Any

from netkiln.errors import ModelError, UnsupportedError, warn
from netkiln.formats.darknet.beside import find_weights
from netkiln.formats.darknet.cfg import Section, read_cfg
from netkiln.formats.darknet.freezing import frozen
from netkiln.formats.darknet.layer import HEADS, layer_name
from netkiln.formats.darknet.reader import already_reported, read_with_other_classes
from netkiln.formats.darknet.weights import SEEN
from netkiln.formats.darknet.writer import write
from netkiln.formats.training import TrainingRequest, TrainingSetup
from netkiln.keywords import Keyword
from netkiln.model.recipe import Recipe
from netkiln.model.snapshots import Snapshot

Fields = dict[str, Any]

_POLICIES = ("constant", "steps", "step", "exp", "poly", "sigmoid", "random", "sgdr")
# What `random=1` multiplies or divides the size by, at most.
_USUAL_SIZE_RANGE = 1.4
# Keys that change Darknet's training and not netkiln's.
_PASSED_OVER = (
    *("adversarial_lr", "attention", "dynamic_minibatch", "mosaic_bound", "cutmix", "dropblock", "assisted_excitation"),
    *("grad_centr", "train_only_bn", "onlyforward", "burnin_update", "clip", "cbn"),
)


def read_training(request: TrainingRequest) -> TrainingSetup:
    with already_reported():
        weights = request.options.weights or find_weights(request.model)
    model = read_with_other_classes(request.model, replace(request.options, weights=weights)) if weights else None
    if request.timed:
        notice = (
            f"The schedule of {request.model.name} is made for days on a GPU. With {Keyword('minutes')}, netkiln's own "
            "fine-tuning recipe takes its place."
        )
        return TrainingSetup(model, snapshots=write_snapshot, notices=(notice,), weights=weights)
    with already_reported():
        sections = read_cfg(request.model)
    recipe, notices = recipe_of(sections), _notices(sections)
    return TrainingSetup(model, recipe, snapshots=write_snapshot, notices=notices, weights=weights)


def write_snapshot(snapshot: Snapshot) -> None:
    """best and last, and step-N where the Recipe asks for periodic ones: each as .cfg, .weights and .names."""
    if snapshot.kind in ("final", "stopped"):
        return
    model = snapshot.model.copy()
    # Darknet divides this by the batch to find the iteration, which must come out right after a change of batch too.
    model.graph.metadata_props[SEEN] = str(snapshot.step * snapshot.batch)
    stem = f"step-{snapshot.step}" if snapshot.kind == "periodic" else snapshot.kind
    # The folder is the run's own, and a run that was killed between two of the files must be able to go on.
    try:
        with already_reported():
            write(model, snapshot.folder / f"{stem}.cfg", force=True)
    except UnsupportedError as cause:
        # A run with a preprocessing of the user's own, which no cfg can hold, is whole in its ONNX files.
        origins = {origin for name, origin in model.card.origins.items() if name.startswith("preprocessing.")}
        if not origins & {"flags", "card"}:
            raise
        warn(cause.message)


def recipe_of(sections: list[Section]) -> Recipe:
    net, *layers = sections
    batch, passes = net.integer("batch", 1, least=1), net.integer("subdivisions", 1, least=1)
    if passes > batch:
        raise net.invalid("subdivisions", f"is more than batch={batch}")
    heads = [layer for layer in layers if layer.kind in HEADS]
    rates = {layer_name(layer): layer.number("learning_rate", 1.0) for layer in layers if "learning_rate" in layer}
    fields = {
        "steps": net.integer("max_batches", 0) or None,
        "batch": batch - batch % passes,
        "passes": passes,
        "order": "drawn",
        "keep_placeholders": True,
        "optimizer": _optimizer(net),
        "schedule": {"warmup": net.integer("burn_in", 0), "warmup_power": net.number("power", 4.0), **_policy(net)},
        "loss": {} if heads else {"label_smoothing": net.number("label_smooth_eps", 0.0)},
        "augment": _colors(net) | (_for_boxes(net, heads[-1]) if heads else _for_classes(net)),
        "layers": [{"match": name + part, "rate": rate} for name, rate in rates.items() for part in ("", "_bn")],
        "average": net.number("ema_alpha", 0.0),
        **frozen(layers),
    }
    return Recipe().changed(fields, net.origin)


def _optimizer(net: Section) -> Fields:
    """Darknet sums its deltas over the batch and divides the rate by it, which comes to SGD on the mean."""
    fields = {"rate": net.number("learning_rate", 1e-3), "decay": net.number("decay", 1e-4)}
    if not net.flag("adam"):
        return {"kind": "sgd", "momentum": net.number("momentum", 0.9), **fields}
    betas = {"momentum": net.number("B1", 0.9), "momentum2": net.number("B2", 0.999)}
    return {"kind": "adam", "epsilon": net.number("eps", 1e-6), **betas, **fields}


def _policy(net: Section) -> Fields:
    length, power = net.integer("max_batches", 0) or None, net.number("power", 4.0)
    match net.text("policy", "constant").split("#")[0]:
        case "constant":
            return {}
        case "steps":
            steps, scales = net.integers("steps"), net.numbers("scales")
            if len(scales) < len(steps):
                raise net.invalid("scales", f"needs a number for each of the {len(steps)} steps")
            milestones = [max(step, 0) for step in steps]
            return {"policy": "multistep", "milestones": milestones, "scales": scales[: len(steps)]}
        case "step":
            return {"policy": "step", "period": net.integer("step", 1, least=1), "gamma": net.number("scale", 1.0)}
        case "exp":
            return {"policy": "step", "period": 1, "gamma": net.number("gamma", 1.0)}
        case "poly":
            return {"policy": "poly", "period": length, "power": power}
        case "sigmoid":
            return {"policy": "sigmoid", "period": net.integer("step", 1, least=1), "gamma": -net.number("gamma", 1.0)}
        case "random":
            return {"policy": "random", "power": power}
        case "sgdr":
            floor = net.number("learning_rate_min", 1e-5) / (net.number("learning_rate", 1e-3) or 1)
            period, growth = net.integer("sgdr_cycle", 0) or length, net.integer("sgdr_mult", 2, least=1)
            return {"policy": "cosine", "period": period, "growth": growth, "floor": min(floor, 1)}
    raise ModelError(f"{net.describe('policy')} is not a policy", f"Darknet's are {', '.join(_POLICIES)}.")


def _either_way(section: Section, key: str) -> float:
    """A factor that multiplies or divides, so that one below 1 means its inverse."""
    value = section.number(key, 1.0)
    if value <= 0:
        raise section.invalid(key, "must be above 0")
    return max(value, 1 / value)


def _colors(net: Section) -> Fields:
    blur = net.integer("blur", 0)
    return {
        "flip": 0.5 if net.integer("flip", 1) else 0,
        "hue": min(abs(net.number("hue", 0.0)), 0.5),
        "saturation": _either_way(net, "saturation"),
        "exposure": _either_way(net, "exposure"),
        # Darknet blurs a third of the images whole, with a Gaussian that a box of half its side is close to.
        **({"blur": 1 / 3, "blur_size": (max(blur // 2, 3),) * 2} if blur else {}),
    }


def _for_boxes(net: Section, head: Section) -> Fields:
    zoom, mixing = _either_way(head, "resize"), net.integer("mixup", 0)
    mosaic = net.flag("mosaic") or mixing == 3
    sizes = head.number("random", 0.0)
    return {
        "jitter": head.number("jitter", 0.2),
        "zoom": (1 / zoom, zoom if head.number("resize", 1.0) > 1 else 1),
        "mosaic": 0.5 if mosaic else 0,
        "mixup": 0.5 if mixing == 1 and not mosaic else 0,
        "noise": min(net.integer("gaussian_noise", 0), 127),
        "size_range": 1 if not sizes else _USUAL_SIZE_RANGE if sizes == 1 else _either_way(head, "random"),
        "most_boxes": head.integer("max", 200, least=1),
    }


def _for_classes(net: Section) -> Fields:
    width = net.integer("width", 1, least=1)
    sides = net.integer("min_crop", width, least=1), net.integer("max_crop", 2 * width, least=1)
    return {
        "zoom": (min(sides) / width, max(sides) / width),
        "aspect": _either_way(net, "aspect"),
        "rotate": min(abs(net.number("angle", 0.0)), 180),
    }


def _notices(sections: list[Section]) -> tuple[str, ...]:
    keys = _PASSED_OVER if any(layer.kind in HEADS for layer in sections) else (*_PASSED_OVER, "mosaic", "mixup")
    unused = [key for key in keys if any(section.number(key, 0.0) for section in sections)]
    notices = {
        f"sets {', '.join(unused)}, which netkiln does not train with.": unused,
        "sets use_cuda_graph, which is for running: training records no graph.": sections[0].flag("use_cuda_graph"),
    }
    return tuple(f"{sections[0].origin} {words}" for words, holds in notices.items() if holds)
