"""Quantizes what pnnx wrote, as ncnn2int8 does. That program is in none of ncnn's Python packages.

Weights get a scale for each channel. A convolution that only convolutions read writes their bytes directly.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import ncnn
import numpy as np

from benchmarks.ncnn_net import load_net

# By layer: the keys of its count of weights, and of whether it has biases.
_CONVOLUTIONS = {"Convolution": ("6", "5"), "ConvolutionDepthWise": ("6", "5")}
_QUANTIZED = _CONVOLUTIONS | {"InnerProduct": ("2", "1")}
_WEIGHTED = _QUANTIZED | {"Deconvolution": ("6", "5"), "DeconvolutionDepthWise": ("6", "5")}
_INT8_TAG = 0x000D4B38


@dataclass
class _Layer:
    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    keys: dict[str, str]

    @staticmethod
    def parse(line: str) -> "_Layer":
        kind, name, inputs, outputs, *rest = line.split()
        middle, end = int(inputs), int(inputs) + int(outputs)
        return _Layer(kind, name, rest[:middle], rest[middle:end], dict(word.split("=") for word in rest[end:]))

    def __str__(self) -> str:
        head = self.kind, self.name, str(len(self.inputs)), str(len(self.outputs))
        return " ".join([*head, *self.inputs, *self.outputs, *map("=".join, self.keys.items())])

    @property
    def words(self) -> int:
        """Of four bytes, in the .bin file. Weights start with a tag."""
        if self.kind in _WEIGHTED:
            weights, biases = (int(self.keys.get(key, 0)) for key in _WEIGHTED[self.kind])
            return 1 + weights + biases * int(self.keys["0"])
        if self.kind == "MemoryData":
            return (self.keys.get("21") == "0") + math.prod(int(self.keys.get(k, 1)) for k in ("0", "1", "11", "2"))
        return 0


def quantize(source: Path, folder: Path, samples: Sequence[Sequence[np.ndarray]]) -> None:
    lines, words = (source / "net.param").read_text().splitlines(), np.fromfile(source / "net.bin", "<f4")
    layers = [_Layer.parse(line) for line in lines[2:]]
    if sum(layer.words for layer in layers) != len(words):
        raise NotImplementedError("the benchmark quantizes for ncnn only networks whose weights are in convolutions")
    scales = _input_scales(source, [layer.inputs[0] for layer in layers if layer.kind in _QUANTIZED], samples)

    def readers(blobs: Sequence[str]) -> Iterator[_Layer]:
        for layer in (layer for layer in layers if set(layer.inputs) & set(blobs)):
            yield from readers(layer.outputs) if layer.kind == "Split" else [layer]

    written = []
    for layer, own in zip(layers, np.split(words, np.cumsum([layer.words for layer in layers])), strict=False):
        if layer.kind not in _QUANTIZED:
            written.append(own)
            continue
        weights, biases = np.split(own[1:], [int(layer.keys[_QUANTIZED[layer.kind][0]])])
        rows = weights.reshape(int(layer.keys["7" if layer.kind == "ConvolutionDepthWise" else "0"]), -1)
        factors = 127 / np.maximum(np.abs(rows).max(axis=1), np.float32(1e-6))
        stored = np.pad(np.rint(rows * factors[:, None]).astype(np.int8).ravel(), (0, -rows.size % 4))
        after = list(readers(layer.outputs))
        writes_bytes = bool(after) and all(each.kind in _CONVOLUTIONS for each in (layer, *after))
        layer.keys["8"] = str(1 + 100 * writes_bytes)
        ends = np.float32([scales[each.inputs[0]] for each in (layer, *after[:writes_bytes])])
        # ncnn is much faster with ReLU than with ReLU6, and they are the same where the bytes end at 6 or before.
        if writes_bytes and layer.keys.get("-23310") == "2,0.0,6.0" and ends[1] >= np.float32(127 / 6):
            layer.keys["9"] = "1"
        written += [np.uint32(_INT8_TAG), stored, biases, factors, ends]
    (folder / "net.param").write_text("\n".join([*lines[:2], *map(str, layers), ""]))
    (folder / "net.bin").write_bytes(b"".join(array.tobytes() for array in written))


def _input_scales(source: Path, blobs: Sequence[str], samples: Sequence[Sequence[np.ndarray]]) -> dict[str, float]:
    net, largest = load_net(source, 1), dict.fromkeys(blobs, 1e-6)
    for inputs in samples:
        with net.create_extractor() as extractor:
            extractor.set_light_mode(False)
            for index, array in enumerate(inputs):
                extractor.input(f"in{index}", ncnn.Mat(array[0]).clone())
            for blob in blobs:
                largest[blob] = max(largest[blob], float(np.abs(np.array(extractor.extract(blob)[1])).max()))
    return {blob: 127 / size for blob, size in largest.items()}
