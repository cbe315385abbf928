"""How a detector with anchors is trained: the losses of its heads, and what its author knows about the data.

The graph's metadata holds this, less what the Card says: the Card has each head's kind, coding and own anchors.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AllowInfNan, BaseModel, ConfigDict, NonNegativeInt, PositiveFloat, ValidationError
from pydantic.dataclasses import dataclass

from netkiln.errors import ModelError, NetkilnError, UnsupportedError
from netkiln.model.card import Decoding, Head, validation_problems
from netkiln.model.graph import ANCHORED
from netkiln.model.model import Model
from netkiln.text import storable

BoxLoss = Literal["mse", "iou", "giou", "diou", "ciou"]
Anchor = tuple[float, float]
Anchors = tuple[Anchor, ...]

_STRICT = ConfigDict(extra="forbid", allow_inf_nan=False)


@dataclass(frozen=True, config=_STRICT)
class YoloHead:
    """A head of YOLOv3 or its successors. The fields have Darknet's names and defaults."""

    # All the anchors that compete for a box, in input pixels; `mask` picks those that this head predicts.
    anchors: Anchors
    mask: tuple[int, ...]
    gaussian: bool = False
    scale_x_y: float = 1.0
    new_coords: bool = False
    ignore_thresh: float = 0.5
    truth_thresh: float = 1.0
    iou_thresh: float = 1.0
    iou_thresh_kind: BoxLoss = "iou"
    iou_loss: BoxLoss = "mse"
    iou_normalizer: float = 0.75
    obj_normalizer: float = 1.0
    cls_normalizer: float = 1.0
    uc_normalizer: float = 1.0
    max_delta: Annotated[float, AllowInfNan()] = math.inf
    objectness_smooth: bool = False
    focal_loss: bool = False
    label_smooth_eps: float = 0.0
    counters_per_class: tuple[PositiveFloat, ...] = ()


@dataclass(frozen=True, config=_STRICT)
class RegionHead:
    """YOLOv2's head."""

    # In grid cells.
    anchors: Anchors
    softmax: bool = False
    bias_match: bool = False
    rescore: bool = False
    thresh: float = 0.5
    coord_scale: float = 1.0
    object_scale: float = 1.0
    noobject_scale: float = 1.0
    class_scale: float = 1.0

    @property
    def mask(self) -> tuple[int, ...]:
        return tuple(range(len(self.anchors)))


TrainedHead = YoloHead | RegionHead

_IN_CARD = ("gaussian", "scale_x_y", "new_coords", "softmax")


class Refusal(BaseModel):
    """An error that an importer keeps for training, since it does not stop the network from running."""

    model_config = _STRICT

    message: str
    details: tuple[str, ...] = ()
    unsupported: bool = False

    @classmethod
    def of(cls, error: NetkilnError) -> Self:
        message, *details = map(storable, (error.message, *error.details))
        return cls(message=message, details=tuple(details), unsupported=isinstance(error, UnsupportedError))

    def error(self) -> NetkilnError:
        return (UnsupportedError if self.unsupported else ModelError)(self.message, *self.details)


class StoredHead(BaseModel):
    model_config = _STRICT

    mask: tuple[NonNegativeInt, ...]
    # None: the Card has it, in this head or else in the last one whose mask picks that place.
    anchors: tuple[Anchor | None, ...]
    # The other fields of a TrainedHead, where they differ from their defaults.
    loss: dict[str, Any] = {}


class AnchoredTraining(BaseModel):
    model_config = _STRICT

    # One for each output; none with a `refusal`.
    heads: tuple[StoredHead, ...] = ()
    refusal: Refusal | None = None
    # Settings that list the classes were written for so many, and lapse with another count, as does their refusal.
    listed_classes: int | None = None
    list_refusal: Refusal | None = None
    # For the default Recipe: whether a mirrored photo keeps its labels, how far hues may turn, and layers to freeze.
    flip: bool = True
    hue: float = 0.0
    freeze: tuple[str, ...] = ()

    def attached_to(self, model: Model) -> Model:
        model = model.copy()
        model.graph.metadata_props[ANCHORED] = self.model_dump_json(exclude_defaults=True)
        return model


def stored_training(model: Model) -> AnchoredTraining | None:
    text = model.graph.metadata_props.get(ANCHORED)
    try:
        return None if text is None else AnchoredTraining.model_validate_json(text)
    except ValidationError as cause:
        raise ModelError(f"{model.name}: its metadata {ANCHORED} is damaged", *validation_problems(cause)) from cause


def training_of(model: Model) -> tuple[AnchoredTraining, Decoding]:
    """Raises where netkiln has no loss for the detector."""
    training, decoding = stored_training(model), model.card.decoding
    if training and training.refusal:
        raise training.refusal.error()
    if not (training and decoding and len(training.heads) == len(decoding.heads) == len(model.graph.outputs)):
        raise UnsupportedError(
            f"{model.name} is not a whole Darknet detector, so the losses of its heads are unknown",
            "Train from a .cfg, or from an ONNX file that netkiln made of one, neither cut nor with decoding added.",
        )
    return training, decoding


def trained_heads(model: Model) -> list[TrainedHead]:
    """One for each of the Model's outputs. Raises unless it can be trained with the classes that it has."""
    if refusal := training_of(model)[0].list_refusal:
        raise refusal.error()
    return heads_of(model)


def heads_of(model: Model) -> list[TrainedHead]:
    """The stored heads, made whole from the Card."""
    training, decoding = training_of(model)
    pairs = list(zip(training.heads, decoding.heads, strict=True))
    try:
        own = [dict(zip(stored.mask, head.anchors, strict=True)) for stored, head in pairs]
        return [_whole(*pair, known) for pair, known in zip(pairs, _with_others(own), strict=True)]
    except (ValueError, LookupError, TypeError) as cause:
        raise ModelError(
            f"{model.name}: the heads in its Card do not fit their loss settings, in its metadata {ANCHORED}",
            "Leave the kind of each head, and the number of its anchors, as they were imported.",
        ) from cause


def _whole(stored: StoredHead, head: Head, known: dict[int, Anchor]) -> TrainedHead:
    anchors = tuple(anchor or known[place] for place, anchor in enumerate(stored.anchors))
    if tuple(anchors[place] for place in stored.mask) != head.anchors:
        raise ValueError("the mask does not pick the Card's anchors")
    if head.kind == "region":
        return RegionHead(anchors, head.softmax, **stored.loss)
    return YoloHead(anchors, stored.mask, head.kind == "gaussian", head.scale_xy, head.new_coords, **stored.loss)


def _with_others(own: Sequence[dict[int, Anchor]]) -> list[dict[int, Anchor]]:
    """For each head, by their places: its own anchors, and those of the other heads."""
    every = {place: anchor for anchors in own for place, anchor in anchors.items()}
    return [every | anchors for anchors in own]


def stored_heads(heads: Sequence[TrainedHead]) -> tuple[StoredHead, ...]:
    own = [{place: head.anchors[place] for place in head.mask} for head in heads]
    return tuple(_stored(head, known) for head, known in zip(heads, _with_others(own), strict=True))


def _stored(head: TrainedHead, known: dict[int, Anchor]) -> StoredHead:
    anchors = tuple(None if known.get(place) == anchor else anchor for place, anchor in enumerate(head.anchors))
    loss = {
        field.name: getattr(head, field.name)
        for field in dataclasses.fields(head)
        if field.name not in ("anchors", "mask", *_IN_CARD) and getattr(head, field.name) != field.default
    }
    return StoredHead(mask=head.mask, anchors=anchors, loss=loss)


def with_anchors(model: Model, anchors: Sequence[Anchors]) -> Model:
    """The Model with new anchors: for each head, all that compete there."""
    training, decoding = training_of(model)
    heads = [dataclasses.replace(head, anchors=new) for head, new in zip(heads_of(model), anchors, strict=True)]
    in_card = [
        old.replace(anchors=[head.anchors[place] for place in head.mask])
        for old, head in zip(decoding.heads, heads, strict=True)
    ]
    training.heads = stored_heads(heads)
    return training.attached_to(model).with_card(model.card.replace(decoding=decoding.replace(heads=in_card)))


def with_class_count(model: Model, classes: int) -> Model:
    """For a Model whose graph scores so many classes."""
    training, decoding = training_of(model)
    if classes != training.listed_classes:
        training.listed_classes = training.list_refusal = None
        for head in training.heads:
            head.loss.pop("counters_per_class", None)
    return training.attached_to(model).with_card(model.card.replace(decoding=decoding.replace(classes=classes)))
