"""The Card: what a graph cannot say about itself. None always means unknown, never a guess."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)

from netkiln.errors import ModelError
from netkiln.model.documents import parse_json
from netkiln.task_names import LayoutName, TaskName
from netkiln.text import storable

CARD_VERSION = 2
_PROBLEMS_SHOWN = 20
# The records in a Card whose fields may each come from another source.
_PARTS = ("preprocessing", "decoding", "pose", "depth", "image")

# Where a field came from, the highest authority first. A default stands only until there is evidence.
Origin = Literal["flags", "card", "file", "format", "graph", "labels", "default"]
Rescale = Literal["fixed", "shift", "double-shift"]
Calibration = Literal["auto", "minmax", "percentile", "mse", "kl"]
Text = Annotated[str, AfterValidator(storable)]
Byte = Annotated[int, Field(ge=0, le=255)]
Fraction = Annotated[float, Field(ge=0, le=1)]
# The C holds these in an int.
Count = Annotated[int, Field(ge=1, lt=2**31)]
# What the columns of a detector's output may hold. `score` is that of the one `class` that a row names.
Part = Literal["box", "objectness", "classes", "score", "class", "keypoints", "angle", "mask", "prototypes", "unused"]
BoxCoding = Literal["center", "corners", "distances"]
Activation = Literal["none", "sigmoid", "tanh"]
Units = Literal["pixels", "fractions", "strides", "anchors"]
Nms = Literal["iou", "diou", "probiou", "none"]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def replace(self, **changes: Any) -> Self:
        """Makes a copy with some fields changed.

        Args:
            **changes: The new values by field name. They are validated as in a new object.

        Returns:
            The copy.
        """
        return type(self)(**{**dict(self), **changes})


class Preprocessing(_Record):
    """How a photo becomes the input tensor: resize it, order its channels, and then take (pixel - mean) / std.

    Attributes:
        channels: The channels that the network takes. "rgba" is a file's four channels, in their stored order.
        mean: In 0-255 units and the network's channel order. One value stands for every channel.
        std: In the same units and order as `mean`.
        resize: "stretch" ignores the photo's shape. "letterbox" fits the photo inside the input and pads it. "crop"
            fills the input and cuts out the centre. "stretch-crop" takes the middle of the stretched photo, as Caffe
            and N2D2 do.
        interpolation: "linear" is OpenCV's bilinear. "darknet" is bilinear on floats, with the corners aligned. "area"
            is the mean of the covered pixels.
        crop_fraction: The share of the photo's short side that "crop" keeps, or of each side for "stretch-crop".
        pad_value: What "letterbox" fills with, from 0 to 255.
        pad_anchor: Where "letterbox" puts the photo.
        white_level: For 16-bit and float photos, the value that becomes 255. "auto" takes the file's own white. "keep"
            leaves the values as stored, and `mean` and `std` are then in their units. With None, `mean` and `std`
            show which is meant.
    """

    channels: Literal["rgb", "bgr", "gray", "rgba"] = "rgb"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[PositiveFloat, ...] = (1.0,)
    resize: Literal["stretch", "letterbox", "crop", "stretch-crop"] = "stretch"
    interpolation: Literal["linear", "darknet", "area"] = "linear"
    crop_fraction: float = Field(default=1.0, gt=0, le=1)
    pad_value: float = 127.5
    pad_anchor: Literal["center", "top-left"] = "center"
    white_level: PositiveFloat | Literal["auto", "keep"] | None = None

    @property
    def channel_count(self) -> int:
        return {"gray": 1, "rgba": 4}.get(self.channels, 3)

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _number_as_list(cls, value: object) -> object:
        return (value,) if isinstance(value, int | float) else value

    @model_validator(mode="after")
    def _one_value_per_channel(self) -> Self:
        allowed = {1, self.channel_count}
        if not {len(self.mean), len(self.std)} <= allowed:
            raise ValueError(f"mean and std need one value, or one for each channel of {self.channels}")
        return self


class Head(_Record):
    """One Darknet detection head. Heads pair with the Model's outputs in order."""

    kind: Literal["yolo", "gaussian", "region", "detection"]
    # (width, height) of this head's own anchors: input pixels, but grid cells for `region`.
    anchors: tuple[tuple[float, float], ...] = ()
    scale_xy: float = 1.0
    new_coords: bool = False
    # region: softmax over classes. With `parents` (-1 for a root), over each group of siblings.
    softmax: bool = False
    parents: tuple[int, ...] = ()
    # detection (YOLOv1): grid side, boxes per cell, and whether sizes are stored as square roots.
    side: PositiveInt = 7
    boxes: PositiveInt = 1
    sqrt: bool = False


class Decoding(_Record):
    """How a detector's raw outputs become boxes, at any input size. The manual's page on detectors has the details.

    Attributes:
        layout: The detector's family. Its preset fills the fields that are left open.
        classes: How many classes there are. 0 is as many as the outputs hold.
        heads: For the "darknet" layout, a head for each output, in place of the fields from `outputs` to `first_class`.
        outputs: For each output, its columns in order. With a grid, each stride may have its own outputs.
        keypoints: How many keypoints, and 2 if each has x and y alone, or 3 if it has a score too.
        by_anchor: Whether a stride's rows go anchor by anchor, not cell by cell.
        planar: Whether a table is stored column by column, where its shape fits both ways.
        channels_last: Whether maps are NHWC, where their shape fits both ways.
        grid: Whether cells lie a stride apart, or are spread evenly over the input. Without a grid, there are none.
        strides: The stride of each grid, in input pixels.
        cell_offset: Where in its cell a box is measured from. 0.5 is the centre.
        anchors: For each stride, the (width, height) of each box of a cell.
        anchor_units: The units of `anchors`.
        clip_anchors: Whether anchors are cut to the input's size.
        priors: In place of a grid, the centre and size of each row's anchor, as fractions of the input.
        boxes: Whether a box is a centre and a size, two corners, or the distances to its four edges.
        bins: How many bins code each of those four numbers, where they are coded as bins.
        axes: Whether x or y comes first.
        units: The units of an offset, which is `units * offset_scale * offset_activation(x)`.
        keypoint_units: The units of keypoints, if they differ. Keypoints are offsets without the activation.
        offset_activation: The activation of an offset.
        offset_scale: The factor on an offset.
        size_activation: The activation of a size.
        size_scale: The factor on a size.
        sizes: A size is `sizes(size_scale * size_activation(x))`, times its anchor or else the units.
        activation: The activation of the class scores.
        objectness_activation: The activation of the objectness.
        exponents: The score is `objectness ** exponents[0] * class ** exponents[1]`, each after its activation.
        background: Which score, if any, belongs to no class.
        first_class: The number of the first class that has a score. `classes` also counts the numbers below it.
        best_class_only: Whether a box gets its best class alone.
        clip: Whether boxes are clipped to the photo.
        nms: The measure of overlap by which boxes suppress each other. "probiou" is for rotated boxes.
        nms_beta: For "diou", the overlap is `IoU - (d^2 / c^2) ** nms_beta`.
        across_classes: Whether boxes of different classes suppress each other too.
        max_candidates: How many of the best boxes enter NMS in all.
        max_class_candidates: How many of each class enter NMS.
        max_class_boxes: How many of each class leave NMS.
        score: The score that a box must exceed, unless the caller gives another.
        iou: The overlap above which one box suppresses another, unless the caller gives another.
        max_boxes: The most boxes for one image, unless the caller gives another number.
    """

    layout: LayoutName
    classes: Annotated[int, Field(ge=0, lt=2**31)] = 0
    heads: tuple[Head, ...] = ()

    outputs: tuple[tuple[Part, ...], ...] | None = None
    keypoints: tuple[Count, Literal[2, 3]] | None = None
    by_anchor: bool | None = None
    planar: bool | None = None
    channels_last: bool | None = None

    grid: Literal["strides", "even"] | None = None
    strides: tuple[PositiveInt, ...] = ()
    cell_offset: float | None = None
    anchors: tuple[tuple[tuple[PositiveFloat, PositiveFloat], ...], ...] | None = None
    anchor_units: Literal["pixels", "fractions", "strides"] | None = None
    clip_anchors: bool | None = None
    priors: tuple[tuple[float, float, float, float], ...] | None = None

    boxes: BoxCoding | None = None
    bins: Count | None = None
    axes: Literal["xy", "yx"] | None = None
    units: Units | None = None
    keypoint_units: Units | None = None
    offset_activation: Activation | None = None
    offset_scale: PositiveFloat | None = None
    size_activation: Activation | None = None
    size_scale: PositiveFloat | None = None
    sizes: Literal["plain", "exp", "square"] | None = None

    activation: Literal["none", "sigmoid", "softmax"] | None = None
    objectness_activation: Literal["none", "sigmoid"] | None = None
    exponents: tuple[PositiveFloat, PositiveFloat] | None = None
    background: Literal["first", "last"] | None = None
    first_class: NonNegativeInt | None = None

    best_class_only: bool | None = None
    clip: bool | None = None
    nms: Nms | None = None
    nms_beta: PositiveFloat = 0.6
    across_classes: bool | None = None
    max_candidates: Count | None = None
    max_class_candidates: Count | None = None
    max_class_boxes: Count | None = None
    score: Fraction | None = None
    iou: Fraction | None = None
    max_boxes: Count | None = None


class PoseCoding(_Record):
    """From a pose network's outputs to keypoints. Heat maps need none of it."""

    # For coordinates: the numbers of each keypoint in order, and whether x and y are pixels or fractions of the input.
    fields: tuple[Literal["x", "y", "score", "other"], ...] = ()
    units: Literal["pixels", "fractions"] | None = None
    # Added to each place in the output's own units. None: 0.5 for heat maps, which is a cell's centre; otherwise 0.
    offset: float | None = None

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if self.fields and not self.fields.count("x") == self.fields.count("y") == 1 >= self.fields.count("score"):
            raise ValueError("fields needs one x, one y, and at most one score")
        return self


class DepthOutput(_Record):
    """What a depth estimator's numbers mean, which its score depends on."""

    # metric: true distances. relative: distances at any scale and shift. inverse: the same of 1 / distance.
    kind: Literal["metric", "relative", "inverse"] | None = None
    # What a data set's true depth holds for one unit: 1000 for millimetres, where the network gives metres.
    truth_scale: PositiveFloat | None = None


class ImageOutput(_Record):
    """From a network's output to an image. What is left out is the inverse of the preprocessing."""

    # The values of black and white.
    range: tuple[float, float] | None = None
    channels: Literal["rgb", "bgr"] | None = None
    # photo: the network works on the photo's own pixels. network: the photo is resized to it, and the output back.
    # None: photo if it enlarges the image or gives the channels that it takes.
    resolution: Literal["photo", "network"] | None = None

    @model_validator(mode="after")
    def _black_is_not_white(self) -> Self:
        if self.range and self.range[0] == self.range[1]:
            raise ValueError("range needs two different values, for black and for white")
        return self


class Quantization(_Record):
    """How an INT8 Model was made."""

    # fixed: any multiplier. shift, double-shift: a product's multiplier has one bit set, or two.
    rescale: Rescale = "fixed"
    weight_bits: int = Field(default=8, ge=4, le=8)
    calibration: Calibration = "auto"
    images: PositiveInt | None = None
    # The layers that stay in float for accuracy's sake, and whether the quantizer was told to add none of its own.
    kept_float: tuple[Text, ...] = ()
    integer_only: bool = False


class Card(_Record):
    """What a graph cannot say about itself. A field that is None is unknown, and never a guess.

    Attributes:
        version: The version of the Card's format. Version 1 is read too.
        task: What the outputs mean, such as "classify", "segment" or "detect".
        labels: The class names, in the order of the outputs.
        colors: An RGB colour to draw each label in. Without them, a built-in palette is used.
        preprocessing: How a photo becomes the input tensor.
        decoding: How a detector's outputs become boxes.
        pose: How a pose network's coordinates are coded: `fields`, `units` and `offset`.
        depth: What a depth network's numbers mean: `kind` and `truth_scale`.
        image: How an output becomes an image: `range`, `channels` and `resolution`.
        blank: Which of a text reader's classes writes nothing.
        scores: Whether the scores, as of a classifier, a one-map segmenter or a matting network, are logits or
            probabilities. None reads that from the graph's last layers.
        undecodable: What the outputs are, in words, where they are known to be no task's answer.
        quantization: How an INT8 Model was made. Its `kept_float` lists the layers that stayed in float.
        origins: Where each field came from, under a name such as "task" or "preprocessing.std".
    """

    version: Literal[2] = 2
    task: TaskName | None = None
    labels: tuple[Text, ...] = ()
    colors: tuple[tuple[Byte, Byte, Byte], ...] = ()
    preprocessing: Preprocessing | None = None
    decoding: Decoding | None = None
    pose: PoseCoding | None = None
    depth: DepthOutput | None = None
    image: ImageOutput | None = None
    blank: Literal["first", "last"] | None = None
    scores: Literal["logits", "probabilities"] | None = None
    undecodable: Text | None = None
    quantization: Quantization | None = None
    origins: dict[str, Origin] = Field(default={}, repr=False)

    @field_validator("version", mode="before")
    @classmethod
    def _migrated(cls, version: object) -> object:
        """Version 2 only added fields."""
        return CARD_VERSION if version == 1 else version

    def __eq__(self, other: object) -> bool:
        """Cards that say the same are equal, however they learnt it."""
        return isinstance(other, Card) and self.claims() == other.claims()

    def __hash__(self) -> int:
        return hash(tuple(self.claims().items()))

    def claims(self, *, stated_only: bool = False) -> dict[str, Any]:
        """Each field that has a value, under a name such as `task` or `preprocessing.std`.

        With `stated_only`, the fields that whoever made the Card left to their defaults are left out.
        """
        found = {name: value for name, value in self if name not in ("version", "origins")}
        for name in _PARTS:
            if part := found.pop(name):
                stated = part.model_fields_set if stated_only else type(part).model_fields
                found |= {f"{name}.{key}": value for key, value in part if key in stated}
        return {name: value for name, value in found.items() if value not in (None, ())}

    @classmethod
    def from_claims(cls, claims: Mapping[str, Any], origins: Mapping[str, Origin]) -> "Card":
        fields: dict[str, Any] = {}
        for name, value in claims.items():
            part, _, key = name.rpartition(".")
            (fields.setdefault(part, {}) if part else fields)[key] = value
        card = cls(**fields)
        return cls(**fields, origins={name: origins.get(name, "default") for name in card.claims()})

    def replace(self, **changes: Any) -> Self:
        """Makes a copy with some fields changed.

        Args:
            **changes: The new values by field name. They are validated as in a new Card.

        Returns:
            The copy. The fields that changed are no longer listed in its `origins`.
        """
        card, before = super().replace(**changes), self.claims()
        same = {name for name, value in card.claims().items() if before.get(name) == value}
        return card.model_copy(update={"origins": {name: at for name, at in card.origins.items() if name in same}})

    def credited(self, origin: Origin) -> Self:
        """With this origin for each field that has none."""
        return self.model_copy(update={"origins": {name: self.origins.get(name, origin) for name in self.claims()}})

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True)

    @classmethod
    def from_json(cls, text: str, origin: str) -> "Card":
        """Parses a stored Card; `origin` names the file in errors."""
        return cls.from_fields(parse_json(text, f"{origin}: the Card", ModelError), origin)

    @classmethod
    def from_fields(cls, fields: Any, origin: str) -> "Card":
        version = fields.get("version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > CARD_VERSION:
            raise ModelError(
                f"{origin} has a version {version} Card, and this netkiln reads up to version {CARD_VERSION}",
                "Upgrade netkiln.",
            )
        try:
            return cls.model_validate(fields)
        except ValidationError as cause:
            raise ModelError(f"{origin}: the Card is not valid", *validation_problems(cause)) from cause


def validation_problems(error: ValidationError) -> list[str]:
    """One line for each of the first invalid fields."""
    items = error.errors()[:_PROBLEMS_SHOWN]
    return [f"{'.'.join(map(str, item['loc'])) or 'Card'}: {item['msg']}" for item in items]
