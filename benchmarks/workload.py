"""What every engine is given, and the cache of what the peers convert it to."""

import hashlib
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import onnx
from platformdirs import user_cache_path

import netkiln
from netkiln.engines.reference import ReferenceEngine
from netkiln.model.graph import Array
from netkiln.tasks.samples import seeded_samples

# Enough to give INT8 real ranges. Its speed does not depend on how good they are.
_CALIBRATION_SAMPLES = 8
# Raise this when a conversion's settings change.
_CACHE_VERSION = 1

# Takes NCHW float32 arrays and gives the outputs in the graph's order.
Run = Callable[..., list[Array]]


@dataclass(frozen=True)
class Workload:
    model: netkiln.Model

    @cached_property
    def onnx(self) -> bytes:
        """The graph as loaded, without netkiln's passes or metadata."""
        proto = self.model.to_proto()
        graph = proto.graph
        for item in (graph, *graph.node):
            item.ClearField("metadata_props")
        bare = onnx.helper.make_model(graph, ir_version=proto.ir_version, opset_imports=proto.opset_import)
        return bare.SerializeToString()

    @cached_property
    def inputs(self) -> list[Array]:
        return self._samples(1, seed=1)[0]

    @cached_property
    def calibration(self) -> list[list[Array]]:
        return self._samples(_CALIBRATION_SAMPLES, seed=2)

    @cached_property
    def expected(self) -> list[Array]:
        return ReferenceEngine(self.model)(*self.inputs)

    @cached_property
    def quantized(self) -> netkiln.Model:
        return netkiln.quantize(self.model, "int8", self._for_quantize, verify=False)

    @cached_property
    def halved(self) -> netkiln.Model:
        return netkiln.quantize(self.model, "fp16", self._for_quantize, verify=False)

    @property
    def _for_quantize(self) -> list:
        return [inputs[0] if len(inputs) == 1 else inputs for inputs in self.calibration]

    def feeds(self, inputs: list[Array]) -> dict[str, Array]:
        return dict(zip(self.model.input_shapes, inputs, strict=True))

    def converted(
        self, package: str, convert: Callable[[Path], None], *, calibrated: bool = False, kind: str = ""
    ) -> Path:
        """The folder that `convert` fills from the model.onnx in it, kept by content and the package's version."""
        digest = hashlib.sha256(f"{_CACHE_VERSION} {version(package)}{kind}".encode())
        digest.update(self.onnx)
        for inputs in self.calibration if calibrated else ():
            digest.update(b"".join(array.tobytes() for array in inputs))
        folder = user_cache_path("netkiln") / "benchmarks" / f"{package}-{digest.hexdigest()[:24]}"
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                partial = Path(scratch) / "partial"
                partial.mkdir()
                (partial / "model.onnx").write_bytes(self.onnx)
                convert(partial)
                for file in partial.glob("model.*"):
                    file.unlink()
                if not folder.exists():
                    partial.rename(folder)
        return folder

    def _samples(self, count: int, seed: int) -> list[list[Array]]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", netkiln.NetkilnWarning)
            return [sample.inputs for sample in seeded_samples(self.model, count, seed)]
