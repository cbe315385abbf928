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
    """A network at one working size.

    The graph is sorted and uses one opset. Every node and value has a unique name, every value has a type and a
    static shape, and constants are initializers. A value that keeps its name through a pass keeps its meaning.
    """

    graph: ir.Graph = field(repr=False)
    card: Card = field(default_factory=Card, repr=False)
    source: Source | None = field(default=None, repr=False)
    # The files that it was loaded from. It is never saved.
    origin: Job | None = field(default=None, repr=False)

    def __repr__(self) -> str:
        return f"Model({self.name!r}, inputs={self.input_shapes}, outputs={self.output_shapes})"

    @property
    def name(self) -> str:
        return self.graph.name or "model"

    @property
    def job(self) -> Job:
        """Whose files the outputs of this Model may replace."""
        return self.origin or Job.of(self.name)

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name_of(value): shape_of(value) for value in self.graph.inputs}

    @property
    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name_of(value): shape_of(value) for value in self.graph.outputs}

    @property
    def size(self) -> tuple[int, int] | None:
        """(width, height) of the first input, if that is an image."""
        shape = next(iter(self.input_shapes.values()), ())
        return (shape[3], shape[2]) if len(shape) == 4 else None

    @property
    def missing(self) -> dict[str, str]:
        """The layers that hold placeholders, each with what it lacks: "weights" or "statistics"."""
        return {name_of(node): node.metadata_props[MISSING] for node in self.graph if MISSING in node.metadata_props}

    def copy(self) -> "Model":
        """A Model whose graph can be edited. The weight arrays are shared: replace them, never change them."""
        return dataclasses.replace(self, graph=self.graph.clone())

    def with_card(self, card: Card) -> "Model":
        return dataclasses.replace(self, card=card)

    def to_proto(self) -> onnx.ModelProto:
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
        """Writes one ONNX file. Without `force`, it replaces only a file that was made from the same source."""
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
