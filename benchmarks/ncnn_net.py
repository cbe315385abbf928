"""Runs what pnnx converted. As a program, it tries the current folder's network on inputs of the given shapes."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import ncnn
import numpy as np


def load_net(folder: Path, threads: int, halves: bool = False) -> ncnn.Net:
    """`halves` is ncnn's own default: FP16 storage and arithmetic, on cores that have them."""
    net = ncnn.Net()
    net.opt.num_threads = threads
    net.opt.use_winograd_convolution = True
    net.opt.use_vulkan_compute = False
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = halves
    net.opt.use_bf16_storage = False
    if net.load_param(str(folder / "net.param")) or net.load_model(str(folder / "net.bin")):
        raise RuntimeError("ncnn cannot load what pnnx wrote")
    return net


def open_net(folder: Path, threads: int, halves: bool = False) -> Callable[..., list[np.ndarray]]:
    net = load_net(folder, threads, halves)
    # pnnx numbers them in the graph's order: out0, out1 and so on.
    outputs = sorted(net.output_names(), key=lambda name: (len(name), name))
    outputs = [name for name in outputs if name.startswith("out")]

    def run(*inputs: np.ndarray) -> list[np.ndarray]:
        with net.create_extractor() as extractor:
            # ncnn has no batch axis. The Mats borrow the arrays, and ncnn copies before it writes to one.
            borrowed = [ncnn.Mat(array[0]) for array in inputs]
            for index, mat in enumerate(borrowed):
                extractor.input(f"in{index}", mat)
            results = [extractor.extract(name) for name in outputs]
            if any(status for status, _ in results):
                raise RuntimeError("ncnn cannot run what pnnx wrote")
            return [np.asarray(mat) for _, mat in results]

    return run


if __name__ == "__main__":
    open_net(Path.cwd(), 1)(*(np.zeros(json.loads(shape), np.float32) for shape in sys.argv[1:]))
