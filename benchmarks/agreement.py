"""How well networks at a lower precision keep FP32's outputs on the ImageNet photos of the test data, as compiled C.

FP16 and INT8 are calibrated on the COCO photos. The exit code is 1 if a network falls short of the goal.
"""

import argparse
import sys

import numpy as np

import netkiln
from benchmarks import networks
from netkiln.checking.agreement import decibels
from netkiln.data.listing import find_images
from netkiln.engines.native import NativeEngine
from netkiln.tasks.samples import open_samples

_GOALS = {"fp16": 0.99, "bf16": 0.99, "int8": 0.95}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agreement", description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=["resnet18"], help="zoo names or files, with trained weights")
    add("--preprocess", help="as for `netkiln run`")
    add("--precision", choices=_GOALS, default="bf16")
    add("--calibrate", type=int, default=100, metavar="N", help="the photos to calibrate on (default: 100)")
    add("--target", default="host", help="of the lower precision; another CPU's runs under QEMU")
    add("--every", type=int, default=1, metavar="N", help="take only every Nth photo")
    add("--cosine", action="store_true", help="judge embeddings, by their mean cosine and not by top-1")
    add("--goal", type=float, help="default: 0.95 for INT8, and else 0.99")
    options, results = parser.parse_args(arguments), []
    photos = find_images(networks.shared_path("data/coco/images"))[: options.calibrate]
    print("| Network | Photos | Same top-1 | Mean cosine | Scores, dB |\n|---|---:|---:|---:|---:|")
    for source in options.models:
        model = netkiln.load(source, preprocess=options.preprocess)
        small = netkiln.quantize(
            model, options.precision, None if options.precision == "bf16" else photos, verify=False
        )
        engines = netkiln.compile(model), NativeEngine(small, target=options.target)
        samples = open_samples(find_images(networks.shared_path("data/imagenet/images"))[:: options.every], model)
        scores = np.array([[engine(*sample.inputs)[0].ravel() for engine in engines] for sample in samples])
        fp32, reduced = scores[:, 0], scores[:, 1]
        same = np.mean(fp32.argmax(axis=1) == reduced.argmax(axis=1))
        cosine = np.mean(np.vecdot(fp32, reduced) / np.linalg.norm(scores, axis=2).prod(axis=1))
        ratio = decibels(fp32.var(axis=1).mean(), np.square(reduced - fp32).mean())
        print(f"| {model.name} | {len(samples)} | {same:.1%} | {cosine:.4f} | {ratio:.1f} |", flush=True)
        results.append(cosine if options.cosine else same)
    return int(min(results) < (options.goal or _GOALS[options.precision]))


if __name__ == "__main__":
    sys.exit(main())
