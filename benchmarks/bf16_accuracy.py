"""How often classifiers in BF16 give FP32's class on the ImageNet photos of the test data, both as compiled C.

The exit code is 1 if one falls short of 99%.
"""

import argparse
import sys

import numpy as np

import netkiln
from benchmarks import networks
from netkiln.checking.agreement import decibels
from netkiln.tasks.samples import open_samples

_GOAL = 0.99


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bf16_accuracy", description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18"], help="zoo names or files, with trained weights")
    parser.add_argument("--preprocess", help="as for `netkiln run`")
    options, shares = parser.parse_args(arguments), []
    print("| Network | Photos | Same top-1 | Scores, dB |\n|---|---:|---:|---:|")
    for source in options.models:
        model = netkiln.load(source, preprocess=options.preprocess)
        engines = [netkiln.compile(one) for one in (model, netkiln.quantize(model, "bf16", verify=False))]
        samples = open_samples(networks.shared_path("data/imagenet/images"), model)
        scores = np.array([[engine(*sample.inputs)[0].ravel() for engine in engines] for sample in samples])
        fp32, bf16 = scores[:, 0], scores[:, 1]
        shares.append(np.mean(fp32.argmax(axis=1) == bf16.argmax(axis=1)))
        ratio = decibels(fp32.var(axis=1).mean(), np.square(bf16 - fp32).mean())
        print(f"| {model.name} | {len(samples)} | {shares[-1]:.1%} | {ratio:.1f} |", flush=True)
    return int(min(shares) < _GOAL)


if __name__ == "__main__":
    sys.exit(main())
