"""Prints the modelled cycles of netkiln, ncnn and XNNPACK on Arm cores, as a Markdown table. They are not times.

It needs the `bench` extra, and the rig that tools/arm/setup in the test data folder makes. Peers are counted once.
"""

import argparse
import os
import re
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx

import netkiln
from benchmarks import cycles, networks
from benchmarks.engines import ENGINES, ncnn_folder
from benchmarks.measure import measure
from benchmarks.workload import Workload
from netkiln.compiler import make_plan
from netkiln.compiler.emit import emit_artifact
from netkiln.compiler.targets import find_target
from netkiln.passes.integer import is_quantized

_NETWORKS = "mobilenet_v1", "mobilenet_v2", "yolo11n-320", "resnet18"
_ROWS = "a76-fp32", "a76-fp16", "a76-int8", "a72-int8", "a710-int8"
# With their names in engines.py.
_PEERS = {"ncnn": "ncnn", "XNNPACK": "LiteRT"}
_LAYER = re.compile(r"(\d+)x(\d+)x(\d+)-(\d+|dw)-k(\d+)s(\d+)")


def _load(name: str) -> netkiln.Model:
    if not (layer := _LAYER.fullmatch(name)):
        return networks.load(*networks.select([name]))
    height, width, channels, filters, kernel, stride = (int(n) if n != "dw" else 0 for n in layer.groups())
    shape = (filters, channels, kernel, kernel) if filters else (channels, 1, kernel, kernel)
    window = f"strides={[stride] * 2}, pads={[kernel // 2] * 4}, group={1 if filters else channels}"
    # The pools keep the image's order, NCHW, away from the layer. --blocks shows its cycles without theirs.
    proto = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> net (float[1,{channels},{height},{width}] x) => (y) '
        f"{{ p = MaxPool<kernel_shape=[1,2], pads=[0,0,0,1]>(x) c = Conv<{window}>({'x' if channels < 4 else 'p'}, w) "
        "r = Relu(c) y = GlobalMaxPool(r) }"
    )
    weights = np.random.default_rng(0).normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return netkiln.load(proto)


def _ours(workload: Workload, core: str, precision: str, options: argparse.Namespace) -> int:
    model = workload.model
    if precision == "int8" and not is_quantized(model):
        model = workload.quantized
    elif precision == "fp16":
        model = workload.halved
    artifact = emit_artifact(make_plan(model, find_target(options.target or cycles.CORES[core].target)), "net")
    with tempfile.TemporaryDirectory() as folder:
        total = cycles.count_ours(core, artifact, Path(folder))
        if options.blocks is not None:
            print(*cycles.costliest(core, artifact, Path(folder), options.blocks), sep="\n", file=sys.stderr)
    return total


def _peer(workload: Workload, core: str, precision: str, name: str) -> int:
    """Its file must first give the network's outputs on this machine."""
    (engine,) = (engine for engine in ENGINES[precision] if engine.name == _PEERS[name])

    def count(folder: Path) -> None:
        if reason := measure(workload, [engine], threads=1, rounds=0, seconds=0)[engine.name].reason:
            raise RuntimeError(reason)
        if name == "ncnn":
            (shape,) = workload.model.input_shapes.values()
            file = ncnn_folder(workload, precision) / "net.param", ",".join(map(str, shape[1:]))
            # The layers between INT8 convolutions may be faster in either type.
            commands = [(*file, floats) for floats in (("fp32", "fp16") if precision == "int8" else (precision,))]
        else:
            from benchmarks.litert_net import converted

            commands = [(converted(workload, precision),)]
        (folder / "cycles").write_text(str(min(cycles.count(core, *command) for command in commands)))

    return int((workload.converted(engine.package, count, kind=f"cycles {core} {precision}") / "cycles").read_text())


def _row(workload: Workload, core: str, precision: str, options: argparse.Namespace) -> list[str]:
    counts = {}
    for name in options.engines:
        try:
            is_ours = name == "netkiln"
            counts[name] = (
                _ours(workload, core, precision, options) if is_ours else _peer(workload, core, precision, name)
            )
        except RuntimeError as error:
            print(f"{name} was not counted in {precision}: {error}", file=sys.stderr)
    best = min((count for name, count in counts.items() if name in _PEERS), default=None)
    cells = [f"{counts[name] / 1e6:.2f}" if name in counts else "not counted" for name in options.engines]
    return [*cells, f"{best / counts['netkiln']:.2f}" if best and "netkiln" in counts else "-"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.arm", description=__doc__)
    rows = [f"{core}-{precision}" for core in cycles.CORES for precision in ("fp32", "fp16", "int8")]
    add = parser.add_argument
    add("--networks", nargs="+", default=_NETWORKS, help="names, files, or layers: 56x56x64-128-k3s1, 7x7x32-dw-k3s2")
    add("--rows", nargs="+", default=_ROWS, choices=rows)
    add("--engines", nargs="+", default=["netkiln", *_PEERS], choices=["netkiln", *_PEERS])
    add("--target", help="in place of each core's own")
    add("--clang", action="store_true", help="in place of gcc")
    add("--blocks", type=int, metavar="N", help="list netkiln's kernels by cost, and its N costliest blocks")
    options = parser.parse_args()
    warnings.simplefilter("ignore", netkiln.NetkilnWarning)
    os.environ["CC"] = "clang --target=aarch64-linux-gnu" if options.clang else ""
    print("Millions of modelled cycles. Lead is the better peer's over netkiln's.\n")
    print("| Network", "Core", "Precision", *options.engines, "Lead |", sep=" | ")
    print("| --- | --- | ---", *["---:"] * len(options.engines), "---: |", sep=" | ")
    for name in options.networks:
        workload = Workload(_load(name))
        for core, precision in (row.split("-") for row in options.rows):
            cells = name, core.upper(), precision.upper(), *_row(workload, core, precision, options)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
