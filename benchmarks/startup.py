"""From nothing to the first answer: the C demo as a new process, against ONNX Runtime's session and first run.

The demo also reads and resizes a photo and decodes boxes. ONNX Runtime's time leaves out those, Python's start and its
own import. It is given for a new process, and for one that has made the same session before, whose memory is warm.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import netkiln
from benchmarks import networks
from benchmarks.engines import ENGINES
from benchmarks.workload import Workload
from netkiln.data.images import read_image
from netkiln.data.listing import find_images
from netkiln.tasks.conventions import image_size_of

_RUNS = 51
_FIRST_SESSION = """
import sys, time, numpy, onnxruntime
onnxruntime.disable_telemetry_events()
options, x = onnxruntime.SessionOptions(), numpy.load(sys.argv[2])
options.intra_op_num_threads = 1
start = time.perf_counter()
session = onnxruntime.InferenceSession(sys.argv[1], options, providers=["CPUExecutionProvider"])
session.run(None, {session.get_inputs()[0].name: x})
print(time.perf_counter() - start)
"""


def seconds_to_answer(demo: Path, photo: Path) -> float:
    """From before the process exists until its first box can be read."""
    start = time.perf_counter()
    with subprocess.Popen([demo, photo], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        answer = process.stdout.readline()
        seconds = time.perf_counter() - start
    if not answer or process.returncode:
        raise SystemExit(f"the demo gave no answer for {photo}")
    return seconds


def seconds_to_run(workload: Workload) -> float:
    runtime = next(engine for engine in ENGINES["fp32"] if engine.package == "onnxruntime")
    start = time.perf_counter()
    run = runtime.open(workload, 1)
    run(*workload.inputs)
    return time.perf_counter() - start


def seconds_to_run_anew(workload: Workload, folder: Path) -> float:
    model, tensor = folder / "model.onnx", folder / "input.npy"
    model.write_bytes(workload.onnx)
    np.save(tensor, workload.inputs[0])
    return float(subprocess.check_output([sys.executable, "-c", _FIRST_SESSION, model, tensor]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("network", nargs="?", default="yolo-fastest-1.1", help="a row of benchmarks/networks.py")
    parser.add_argument("--photo", type=Path, help="default: a photo of the test data")
    options = parser.parse_args()
    (network,) = networks.select([options.network])
    workload = Workload(networks.load(network))
    photo = options.photo or find_images(networks.shared_path("data/coco/images"))[0]
    with tempfile.TemporaryDirectory() as name:
        folder = netkiln.build(workload.model, Path(name)).folder
        subprocess.run(["make", "-s", "demo"], cwd=folder, check=True)
        Image.fromarray(read_image(photo)).resize(image_size_of(workload.model)).save(folder / "photo.ppm")
        turns = [
            (
                seconds_to_answer(folder / "demo", folder / "photo.ppm"),
                seconds_to_run_anew(workload, folder),
                seconds_to_run(workload),
            )
            for _ in range(_RUNS)
        ]
    ours, anew, again = (1000 * statistics.median(times) for times in zip(*turns, strict=True))
    print(f"{network.name}: the C demo takes {ours:.1f} ms")
    print(f"ONNX Runtime in a new process: {anew:.1f} ms, {anew / ours:.1f} times as long")
    print(f"ONNX Runtime in a warm process: {again:.1f} ms, {again / ours:.1f} times as long")


if __name__ == "__main__":
    main()
