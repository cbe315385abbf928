"""Settles a Model's Card from evidence. Each source fills only the fields that those above it leave open."""

from collections.abc import Mapping, Sequence
from typing import Any

from netkiln.formats.evidence.boxes import padding_of, read_boxes
from netkiln.formats.evidence.outputs import read_task
from netkiln.formats.evidence.pixels import read_scaling
from netkiln.model import Card, Model
from netkiln.model.card import Origin
from netkiln.tasks.conventions import unknown_scale

Claims = Mapping[str, Any]

_SCALE = {"preprocessing.mean", "preprocessing.std"}
_BOX_CODING = {"decoding.boxes", "decoding.units"}
_IMAGENET_CLASSES = 1000


class _Findings:
    def __init__(self) -> None:
        self.claims: dict[str, Any] = {}
        self.origins: dict[str, Origin] = {}

    def add(self, origin: Origin, claims: Claims) -> None:
        """Takes the claims that are still open, and that are about the task and the layout already settled."""
        if self.claims.get("task", "detect") != "detect" or self._contradicts(claims, "decoding.layout"):
            claims = {name: value for name, value in claims.items() if not name.startswith("decoding.")}
        if "labels" in self.claims and len(self.claims["labels"]) != len(claims.get("colors", ())):
            claims = {name: value for name, value in claims.items() if name != "colors"}
        for name in claims.keys() - self.claims.keys():
            self.claims[name], self.origins[name] = claims[name], origin
        if "decoding.layout" in self.claims and "task" not in self.claims:
            self.add(origin, {"task": "detect"})

    def has(self, part: str) -> bool:
        return any(name.startswith(f"{part}.") for name in self.claims)

    def _contradicts(self, claims: Claims, name: str) -> bool:
        return name in self.claims and claims.get(name, self.claims[name]) != self.claims[name]


def settle(model: Model, told: Sequence[tuple[Origin, Claims]] = ()) -> Model:
    """The Model with a task, and all else that can be known. `told` is what the user says, the last word first."""
    found, own = _Findings(), model.card.credited("file")
    for origin, claims in told:
        found.add(origin, claims)
    claims = own.claims()
    # The layout goes with its fields, so that another layout's are left out.
    layout = {name: claims[name] for name in claims.keys() & {"decoding.layout"}}
    for name, value in claims.items():
        if own.origins[name] != "default":
            found.add(own.origins[name], {name: value} | (layout if name.startswith("decoding.") else {}))
    _settle_outputs(model, found)
    _settle_photos(model, found)
    return model.with_card(Card.from_claims(found.claims, found.origins))


def _settle_outputs(model: Model, found: _Findings) -> None:
    claims = found.claims
    labels, layout = len(claims.get("labels", ())), claims.get("decoding.layout")
    if "undecodable" in claims and not layout:
        found.add(found.origins["undecodable"], {"task": "raw"})
    is_open = not layout or (layout in ("yolov5", "yolov8") and not claims.keys() >= _BOX_CODING)
    if claims.get("task", "detect") == "detect" and is_open and ("undecodable" not in claims or layout):
        classes = claims.get("decoding.classes", labels)
        if decoding := read_boxes(model, classes, is_detector="task" in claims):
            found.add("graph", Card(decoding=decoding).claims())
    if "task" not in claims and (read := read_task(model, labels)):
        found.add(read[1], {"task": read[0]})
    # TensorFlow's ImageNet classifiers have a class of their own before the 1,000.
    sizes = [max(shape, default=1) for shape in model.output_shapes.values()]
    if claims.get("task") == "classify" and (labels, sizes) == (_IMAGENET_CLASSES, [_IMAGENET_CLASSES + 1]):
        claims["labels"] = ("background", *claims["labels"])
    found.add("default", {"task": "raw"})


def _settle_photos(model: Model, found: _Findings) -> None:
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
