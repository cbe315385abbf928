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
        """A validated copy with some fields changed."""
        return type(self)(**{**dict(self), **changes})


class Preprocessing(_Record):
    """From an image to the input tensor: resize, order the channels, then (pixel - mean) / std."""

    # rgba: a file's four channels, in their stored order.
    channels: Literal["rgb", "bgr", "gray", "rgba"] = "rgb"
    # In 0-255 units and the network's channel order; one value stands for every channel.
    mean: tuple[float, ...] = (0.0,)
    std: tuple[PositiveFloat, ...] = (1.0,)
    # stretch-crop: the middle of the stretched photo, as Caffe and N2D2 take it.
    resize: Literal["stretch", "letterbox", "crop", "stretch-crop"] = "stretch"
    # linear: OpenCV's bilinear. darknet: bilinear on floats with corners aligned. area: the mean of covered pixels.
    interpolation: Literal["linear", "darknet", "area"] = "linear"
    # The share of the image's short side that `crop` keeps, or of each side for `stretch-crop`.
    crop_fraction: float = Field(default=1.0, gt=0, le=1)
    # What `letterbox` fills with (0-255), and where it puts the image.
    pad_value: float = 127.5
    pad_anchor: Literal["center", "top-left"] = "center"
    # For 16-bit and float photos. A number: that value becomes 255. auto: so does the file's own white. keep: values
    # stay as stored, and mean and std are in their units. None: mean and std show which.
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
    """From a detector's raw outputs to boxes, at any input size. The `layout`'s preset fills what is left open."""

    layout: LayoutName
    # 0: as many as the outputs hold.
    classes: Annotated[int, Field(ge=0, lt=2**31)] = 0
    # For darknet, in place of the four groups below.
    heads: tuple[Head, ...] = ()

    # Where the fields lie. For each output, its columns in order; with a grid, each stride may have its own outputs.
    outputs: tuple[tuple[Part, ...], ...] | None = None
    # How many keypoints, and whether each has x and y alone or a score too.
    keypoints: tuple[Count, Literal[2, 3]] | None = None
    # Whether a stride's rows go anchor by anchor, not cell by cell.
    by_anchor: bool | None = None
    # Where a shape fits both ways: whether a table is stored column by column, and whether maps are NHWC.
    planar: bool | None = None
    channels_last: bool | None = None

    # The anchors. Cells lie a stride apart, or are spread evenly over the input. Without a grid, there are none.
    grid: Literal["strides", "even"] | None = None
    strides: tuple[PositiveInt, ...] = ()
    # Where a box is measured from in its cell: 0.5 is the centre.
    cell_offset: float | None = None
    # For each stride, the (width, height) of each box of a cell, and whether those are cut to the input's size.
    anchors: tuple[tuple[tuple[PositiveFloat, PositiveFloat], ...], ...] | None = None
    anchor_units: Literal["pixels", "fractions", "strides"] | None = None
    clip_anchors: bool | None = None
    # In place of a grid: the centre and size of each row's anchor, as fractions of the input.
    priors: tuple[tuple[float, float, float, float], ...] | None = None

    # How a box is coded: a centre and a size, two corners, or distances to its four edges; perhaps each as bins.
    boxes: BoxCoding | None = None
    bins: Count | None = None
    axes: Literal["xy", "yx"] | None = None
    # An offset is units * offset_scale * offset_activation(x). Keypoints are offsets without the activation.
    units: Units | None = None
    keypoint_units: Units | None = None
    offset_activation: Activation | None = None
    offset_scale: PositiveFloat | None = None
    # A size is sizes(size_scale * size_activation(x)), times its anchor or else the units.
    size_activation: Activation | None = None
    size_scale: PositiveFloat | None = None
    sizes: Literal["plain", "exp", "square"] | None = None

    # The score is objectness ** exponents[0] * class ** exponents[1], each after its activation.
    activation: Literal["none", "sigmoid", "softmax"] | None = None
    objectness_activation: Literal["none", "sigmoid"] | None = None
    exponents: tuple[PositiveFloat, PositiveFloat] | None = None
    # A score that belongs to no class, and the number of the first class that has a score. `classes` also counts the
    # numbers below that one.
    background: Literal["first", "last"] | None = None
    first_class: NonNegativeInt | None = None

    # Whether a box gets its best class alone, and is clipped to the photo.
    best_class_only: bool | None = None
    clip: bool | None = None
    # Boxes suppress each other when IoU, or for `diou` IoU - (d^2 / c^2) ** nms_beta, exceeds the limit. `probiou` is
    # for rotated boxes.
    nms: Nms | None = None
    nms_beta: PositiveFloat = 0.6
    # Whether they do so even where their classes differ.
    across_classes: bool | None = None
    # How many of the best boxes enter NMS, in all and of each class, and how many of each class leave it.
    max_candidates: Count | None = None
    max_class_candidates: Count | None = None
    max_class_boxes: Count | None = None
    # The limits that hold unless the caller gives others.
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
    version: Literal[2] = 2
    task: TaskName | None = None
    labels: tuple[Text, ...] = ()
    # RGB, one per label.
    colors: tuple[tuple[Byte, Byte, Byte], ...] = ()
    preprocessing: Preprocessing | None = None
    decoding: Decoding | None = None
    pose: PoseCoding | None = None
    depth: DepthOutput | None = None
    image: ImageOutput | None = None
    # Which of a text reader's classes writes nothing.
    blank: Literal["first", "last"] | None = None
    # What a classifier, a one-map segmenter or a matting network gives. None: read it from the graph's last layers.
    scores: Literal["logits", "probabilities"] | None = None
    # What the outputs are, where they are known not to be classes, a mask or plain boxes.
    undecodable: Text | None = None
    quantization: Quantization | None = None
    # By the names of `claims`.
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
        """A validated copy with some fields changed. Those no longer have their earlier origin."""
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
