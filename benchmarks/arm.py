"""Prints the modelled cycles of netkiln on Arm cores, as a Markdown table. They are not times.

It needs the rig that tools/arm/setup in the test data folder makes.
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
from benchmarks.workload import Workload
from netkiln.compiler import make_plan
from netkiln.compiler.emit import emit_artifact
from netkiln.compiler.targets import find_target
from netkiln.passes.integer import is_quantized

_NETWORKS = "mobilenet_v1", "mobilenet_v2", "yolo11n-320", "resnet18"
_ROWS = "a76-fp32", "a76-fp16", "a76-int8", "a72-int8", "a710-int8"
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
        model = netkiln.quantize(model, "fp16", [inputs[0] for inputs in workload.calibration], verify=False)
    artifact = emit_artifact(make_plan(model, find_target(options.target or cycles.CORES[core].target)), "net")
    with tempfile.TemporaryDirectory() as folder:
        total = cycles.count_ours(core, artifact, Path(folder))
        if options.blocks is not None:
            print(*cycles.costliest(core, artifact, Path(folder), options.blocks), sep="\n", file=sys.stderr)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.arm", description=__doc__)
    rows = [f"{core}-{precision}" for core in cycles.CORES for precision in ("fp32", "fp16", "int8")]
    add = parser.add_argument
    add("--networks", nargs="+", default=_NETWORKS, help="names, files, or layers: 56x56x64-128-k3s1, 7x7x32-dw-k3s2")
    add("--rows", nargs="+", default=_ROWS, choices=rows)
    add("--target", help="in place of each core's own")
    add("--clang", action="store_true", help="in place of gcc")
    add("--blocks", type=int, metavar="N", help="list netkiln's kernels by cost, and its N costliest blocks")
    options = parser.parse_args()
    warnings.simplefilter("ignore", netkiln.NetkilnWarning)
    os.environ["CC"] = "clang --target=aarch64-linux-gnu" if options.clang else ""
    print("| Network | Core | Precision | netkiln |\n| --- | --- | --- | ---: |")
    for name in options.networks:
        workload = Workload(_load(name))
        for core, precision in (row.split("-") for row in options.rows):
            ours = _ours(workload, core, precision, options)
            print(f"| {name} | {core.upper()} | {precision.upper()} | {ours / 1e6:.2f} |", flush=True)


if __name__ == "__main__":
    main()
