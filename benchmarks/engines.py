"""Each engine at its best, behind one call: float32 NCHW in and out, layout changes included."""

import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import netkiln
from benchmarks.pnnx_rewrites import for_pnnx
from benchmarks.workload import Run, Workload


@dataclass(frozen=True)
class Engine:
    name: str
    # The distribution whose version is reported.
    package: str
    precision: str
    open: Callable[[Workload, int], Run]


def _netkiln(workload: Workload, threads: int) -> Run:
    return netkiln.compile(workload.model, threads=threads)


def _netkiln_int8(workload: Workload, threads: int) -> Run:
    return netkiln.compile(workload.quantized, threads=threads)


def _netkiln_fp16(workload: Workload, threads: int) -> Run:
    return netkiln.compile(workload.halved, threads=threads)


def _netkiln_bf16(workload: Workload, threads: int) -> Run:
    return netkiln.compile(netkiln.quantize(workload.model, "bf16", verify=False), threads=threads)


def _onnxruntime(workload: Workload, threads: int, source: Path | None = None) -> Run:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(source or workload.onnx, options, providers=["CPUExecutionProvider"])
    names = list(workload.model.input_shapes)
    return lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))


def quantize_with_onnxruntime(folder: Path, feeds: Iterator[dict], *, tuned: bool) -> Path:
    """Writes int8.onnx from the folder's model.onnx, with the quantizer's defaults unless it is `tuned`."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(feeds, None)

    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8} if tuned else {}
    # This folds batch norm, which would otherwise stay between the integer convolutions.
    quantization.quant_pre_process(folder / "model.onnx", folder / "model.folded.onnx", skip_symbolic_shape=True)
    quantization.quantize_static(folder / "model.folded.onnx", folder / "int8.onnx", Reader(), **options)
    return folder / "int8.onnx"


def _onnxruntime_int8(workload: Workload, threads: int) -> Run:
    def convert(folder: Path) -> None:
        quantize_with_onnxruntime(folder, map(workload.feeds, workload.calibration), tuned=True)

    return _onnxruntime(workload, threads, workload.converted("onnxruntime", convert, calibrated=True) / "int8.onnx")


def _openvino(workload: Workload, threads: int, source: Path | None = None, *, as_it_comes: bool = False) -> Run:
    """As it comes, it chooses its own precision: BF16 where the CPU has that."""
    import openvino

    core = openvino.Core()
    model = core.read_model(source or workload.onnx)
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    settings |= {} if as_it_comes else {"INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(model, "CPU", settings)
    # The latency hint keeps to one thread a core, which can be fewer threads than the others get.
    if compiled.get_property("INFERENCE_NUM_THREADS") < threads:
        compiled = core.compile_model(model, "CPU", {**settings, "ENABLE_HYPER_THREADING": True})
    request = compiled.create_infer_request()
    return lambda *inputs: list(request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple())


def _openvino_int8(workload: Workload, threads: int) -> Run:
    def convert(folder: Path) -> None:
        import nncf
        import openvino

        samples = nncf.Dataset(workload.calibration)
        model = nncf.quantize(openvino.Core().read_model(workload.onnx), samples, subset_size=len(workload.calibration))
        openvino.save_model(model, folder / "int8.xml", compress_to_fp16=False)

    return _openvino(workload, threads, workload.converted("nncf", convert, calibrated=True) / "int8.xml")


def ncnn_folder(workload: Workload, precision: str) -> Path:
    """Where net.param and net.bin are."""
    if precision == "int8":
        from benchmarks.ncnn_int8 import quantize

        floats = ncnn_folder(workload, "fp32")
        return workload.converted("ncnn", lambda to: quantize(floats, to, workload.calibration), calibrated=True)
    convertible = Workload(for_pnnx(workload.model))

    def convert(folder: Path) -> None:
        # The package's Python side imports torch, which its program does not need.
        program = Path(find_spec("pnnx").origin).with_name("pnnx")
        shapes = [str(list(shape)).replace(" ", "") for shape in workload.model.input_shapes.values()]
        files = ["ncnnparam=net.param", "ncnnbin=net.bin", "pnnxpy=model.pnnx.py", "ncnnpy=model.ncnn.py"]
        _call("pnnx", [program, "model.onnx", f"inputshape={','.join(shapes)}", "fp16=0", *files], folder)
        if any(node.op_type == "SpaceToDepth" for node in convertible.model.graph):
            # pnnx gives it PyTorch's channel order, mode 0 of ncnn's Reorg. ONNX's is mode 1.
            param = folder / "net.param"
            param.write_text(re.sub(r"(?m)^(Reorg .* 1=)0$", r"\g<1>1", param.read_text()))
        # ncnn crashes on a graph that was converted badly, so its first run is in another process.
        _call("ncnn", [sys.executable, Path(__file__).with_name("ncnn_net.py"), *shapes], folder)

    return convertible.converted("pnnx", convert)


def _ncnn(workload: Workload, threads: int, precision: str = "fp32") -> Run:
    from benchmarks.ncnn_net import open_net

    run = open_net(ncnn_folder(workload, precision), threads, halves=precision != "fp32")
    shapes = list(workload.model.output_shapes.values())
    return lambda *inputs: [np.reshape(array, shape) for array, shape in zip(run(*inputs), shapes, strict=True)]


def _litert(workload: Workload, threads: int, precision: str = "fp32") -> Run:
    from benchmarks.litert_net import converted, open_net

    return open_net(converted(workload, precision), threads)


def _call(name: str, command: list, folder: Path) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        lines = done.stderr.strip().splitlines()
        # ncnn names the layer that it lacks first; pnnx logs its work, and the fault last.
        said = lines[:1] if name == "ncnn" else lines[-1:]
        raise RuntimeError(" ".join([f"{name} ended with status {done.returncode}.", *said]))


# For each precision, netkiln comes first. An engine of another precision is shown, but is not a peer.
ENGINES = {
    "fp32": (
        Engine("netkiln", "netkiln", "fp32", _netkiln),
        Engine("ONNX Runtime", "onnxruntime", "fp32", _onnxruntime),
        Engine("OpenVINO", "openvino", "fp32", _openvino),
        Engine("ncnn", "ncnn", "fp32", _ncnn),
        Engine("LiteRT", "ai-edge-litert", "fp32", _litert),
    ),
    "fp16": (
        Engine("netkiln", "netkiln", "fp16", _netkiln_fp16),
        Engine("netkiln FP32", "netkiln", "fp32", _netkiln),
        Engine("ncnn", "ncnn", "fp16", partial(_ncnn, precision="fp16")),
        Engine("LiteRT", "ai-edge-litert", "fp16", partial(_litert, precision="fp16")),
    ),
    "bf16": (
        Engine("netkiln", "netkiln", "bf16", _netkiln_bf16),
        Engine("OpenVINO as it comes", "openvino", "bf16", partial(_openvino, as_it_comes=True)),
    ),
    "int8": (
        Engine("netkiln", "netkiln", "int8", _netkiln_int8),
        Engine("netkiln FP32", "netkiln", "fp32", _netkiln),
        Engine("ONNX Runtime", "onnxruntime", "int8", _onnxruntime_int8),
        Engine("OpenVINO", "openvino", "int8", _openvino_int8),
        Engine("ncnn", "ncnn", "int8", partial(_ncnn, precision="int8")),
        Engine("LiteRT", "ai-edge-litert", "int8", partial(_litert, precision="int8")),
    ),
}
