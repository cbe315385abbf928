"""The Model: a standard ONNX graph and its Card."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

import onnx
import onnx_ir as ir

from netkiln import __version__
from netkiln.errors import UnsupportedError, UsageError
from netkiln.files import StrPath
from netkiln.jobs import Job, blank_stamp, require_replaceable, write_outputs
from netkiln.model.bfloat16 import has_bfloats
from netkiln.model.card import Card
from netkiln.model.graph import IR_VERSION, MISSING, name_of, shape_of

CARD_KEY = "netkiln.card"
SOURCE_KEY = "netkiln.source"
# Graph metadata: the scales of an FP16 Model, as JSON.
FP16_KEY = "netkiln.fp16"

# Under any of these names, ONNX bytes would pass for another format.
_OTHER_SUFFIXES = (
    *(".cfg", ".weights", ".prototxt", ".pbtxt", ".caffemodel", ".ini", ".yaml", ".yml", ".json"),
    *(".pb", ".meta", ".tflite", ".keras", ".h5", ".hdf5", ".pt", ".pth", ".pt2", ".safetensors"),
    *(".ort", ".xml", ".param", ".engine", ".plan", ".mlmodel", ".mlpackage", ".c", ".h"),
)


@dataclass(frozen=True)
class Source:
    """The text that a Model was read from. Only that format's writer reads it."""

    format: str
    text: str


@dataclass(frozen=True, eq=False)
class Model:
    """A network at one input size, as `load` returns it. No function changes the Model that it is given.

    Attributes:
        graph: The ONNX graph, as an `onnx_ir.Graph`. It is sorted and uses one opset. Every node and value has a unique
            name, every value has a type and a static shape, and constants are initializers. A value that keeps its
            name through a rewrite of the graph keeps its meaning.
        card: What the graph cannot say about itself: its task, labels, preprocessing and decoding.
    """

    graph: ir.Graph = field(repr=False)
    card: Card = field(default_factory=Card, repr=False)
    # The text that it was read from, for the formats that can be written back.
    source: Source | None = field(default=None, repr=False)
    # The files that it was loaded from. It is never saved.
    origin: Job | None = field(default=None, repr=False)

    def __repr__(self) -> str:
        return f"Model({self.name!r}, inputs={self.input_shapes}, outputs={self.output_shapes})"

    @property
    def name(self) -> str:
        """The graph's name, or "model" if it has none."""
        return self.graph.name or "model"

    @property
    def job(self) -> Job:
        """Whose files the outputs of this Model may replace."""
        return self.origin or Job.of(self.name)

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each input by its name, in the graph's order. An image is NCHW."""
        return {name_of(value): shape_of(value) for value in self.graph.inputs}

    @property
    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each output by its name, in the graph's order."""
        return {name_of(value): shape_of(value) for value in self.graph.outputs}

    @property
    def size(self) -> tuple[int, int] | None:
        """The (width, height) of the first input, or None if that is not an image."""
        shape = next(iter(self.input_shapes.values()), ())
        return (shape[3], shape[2]) if len(shape) == 4 else None

    @property
    def missing(self) -> dict[str, str]:
        """The layers that hold only placeholders, each with what it lacks: "weights" or batch-norm "statistics"."""
        return {name_of(node): node.metadata_props[MISSING] for node in self.graph if MISSING in node.metadata_props}

    def copy(self) -> "Model":
        """Makes a copy whose graph can be edited.

        Returns:
            The copy. It shares its weight arrays with this Model, so replace an array and never change it in place.
        """
        return dataclasses.replace(self, graph=self.graph.clone())

    def with_card(self, card: Card) -> "Model":
        """Pairs the same graph with another Card.

        Args:
            card: The Card that replaces the present one, as a whole.

        Returns:
            A new Model, which shares this one's graph.

        Example:
            ```python
            named = model.with_card(model.card.replace(labels=["cat", "dog"]))
            ```
        """
        return dataclasses.replace(self, card=card)

    def to_proto(self) -> onnx.ModelProto:
        """Converts the Model to an ONNX message.

        Returns:
            A standard ONNX model, with the Card as JSON in its metadata under `netkiln.card`.
        """
        metadata = {CARD_KEY: self.card.to_json()}
        if self.source:
            metadata[SOURCE_KEY] = json.dumps(dataclasses.asdict(self.source))
        return ir.serde.serialize_model(
            ir.Model(
                self.graph,
                ir_version=IR_VERSION,
                producer_name="netkiln",
                producer_version=__version__,
                metadata_props=metadata,
            )
        )

    def save(self, path: StrPath, *, force: bool = False) -> None:
        """Writes the Model and its Card as one ONNX file.

        Args:
            path: The file to write. End its name with .onnx: another format's suffix is refused.
            force: Replaces any file at `path`. Otherwise it replaces only an unedited file that was made from the same
                source, and never the file that the Model came from.

        Raises:
            OutputError: The file cannot be written, or only `force` replaces it.
            UnsupportedError: The weights exceed the 2 GB that one ONNX file holds.

        Example:
            ```python
            netkiln.load("yolov4-tiny.cfg").save("yolov4-tiny.onnx")
            ```
        """
        _require_onnx_name(Path(path))
        weights = sum(value.const_value.nbytes for value in self.graph.initializers.values() if value.const_value)
        if weights >= onnx.checker.MAXIMUM_PROTOBUF:
            raise UnsupportedError(f"{path}: {weights:,} bytes of weights do not fit one ONNX file, which holds 2 GB")
        proto = self.to_proto()
        proto.doc_string = blank_stamp()
        content = proto.SerializeToString()
        del proto
        is_reduced = self.card.quantization or FP16_KEY in self.graph.metadata_props or has_bfloats(self.graph)
        write_outputs({Path(path): content}, reducing(self.job) if is_reduced else self.job, force=force, durable=True)


def reducing(job: Job) -> Job:
    """Reducing precision is another job, since the float Model cannot be had back from its result."""
    return Job.of(job, "reduced precision")


def require_savable(path: Path, job: Job, *, force: bool = False) -> None:
    """Raises before long work what `Model.save` would raise after it."""
    _require_onnx_name(path)
    require_replaceable([path], job, force=force)


def _require_onnx_name(path: Path) -> None:
    if path.suffix.lower() in _OTHER_SUFFIXES:
        raise UsageError(
            f"{path} would hold ONNX, and {path.suffix} names another format",
            "End the name with .onnx. From that file, `netkiln convert` writes .cfg, .prototxt and .ini files.",
        )
