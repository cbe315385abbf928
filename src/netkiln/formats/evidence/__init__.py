"""Settles a Model's Card from evidence."""

from collections.abc import Sequence

from netkiln.formats.evidence.pixels import read_scaling
from netkiln.model import Card, Model
from netkiln.model.card import Origin
from netkiln.tasks import all_tasks
from netkiln.tasks.base import Claims, Evidence
from netkiln.tasks.conventions import unknown_scale
from netkiln.tasks.detect.presets import padding_of

_SCALE = {"preprocessing.mean", "preprocessing.std"}


def settle(model: Model, told: Sequence[tuple[Origin, Claims]] = ()) -> Model:
    """The Model with a task, and all else that can be known. `told` is what the user says, the last word first."""
    found, own = Evidence(), model.card.credited("file")
    for origin, claims in told:
        found.add(origin, claims)
    claims = own.claims()
    # The layout goes with its fields, so that another layout's are left out.
    layout = {name: claims[name] for name in claims.keys() & {"decoding.layout"}}
    for name, value in claims.items():
        if own.origins[name] != "default":
            found.add(own.origins[name], {name: value} | (layout if name.startswith("decoding.") else {}))
    for task in reversed(all_tasks()):
        if found.claims.get("task", task.name) == task.name:
            task.settle(model, found)
    found.add("default", {"task": "raw"})
    _settle_photos(model, found)
    return model.with_card(Card.from_claims(found.claims, found.origins))


def _settle_photos(model: Model, found: Evidence) -> None:
    claims, shapes = found.claims, list(model.input_shapes.values())
    if model.size is None:
        return
    if not claims.keys() & _SCALE and len(shapes) == 1:
        found.add("graph", read_scaling(model.graph.inputs[0]))
    if not found.has("preprocessing"):
        return
    # A Card that asks for BGR and no scale describes OpenCV's own bytes.
    if (claims.get("preprocessing.channels"), found.origins.get("preprocessing.channels")) == ("bgr", "card"):
        found.add("card", {} if claims.keys() & _SCALE else {"preprocessing.mean": (0,), "preprocessing.std": (1,)})
    if not claims.keys() & _SCALE:
        raise unknown_scale(model)
    if channels := {1: "gray", 4: "rgba"}.get(shapes[0][1]):
        found.add("graph", {"preprocessing.channels": channels})
    # A user may leave values unscaled to get a sensor's own. A file or a graph that does so expects bytes.
    is_told = any(found.origins.get(name) in ("flags", "card") for name in _SCALE)
    if not is_told and (claims.get("preprocessing.mean"), claims.get("preprocessing.std")) == ((0,), (1,)):
        found.add("default", {"preprocessing.white_level": "auto"})
    if claims.get("preprocessing.resize") == "letterbox":
        found.add("graph", padding_of(claims.get("decoding.layout")))
