"""INT8 accuracy of netkiln beside ONNX Runtime's quantizer and NNCF, as a Markdown table.

Every result is a QDQ file, and is scored through netkiln's compiled C, which equals the file's integer arithmetic on
any CPU. The peers come with `pip install -e '.[bench]'`. The exit code is 1 if netkiln misses a goal.
"""

import argparse
import logging
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import netkiln
from benchmarks import networks
from benchmarks.engines import quantize_with_onnxruntime
from benchmarks.networks import Network
from benchmarks.workload import Workload
from netkiln.data.listing import find_images
from netkiln.engines.base import Engine
from netkiln.tasks.samples import Sample, open_samples


@dataclass(frozen=True)
class Case:
    network: Network
    # A folder of the test data, and the stride at which its photos are taken.
    calibration: tuple[str, int]
    scored: tuple[str, int]
    # With a metric, what is scored is a whole labelled data set.
    metric: str | None
    # The least agreement with FP32, and the largest drop of the metric.
    goal: tuple[float, float]
    preprocessing: dict = field(default_factory=dict)

    def load(self) -> netkiln.Model:
        model = networks.load(self.network)
        preprocessing = model.card.preprocessing.replace(**self.preprocessing)
        task = "detect" if self.metric == "ap50" else model.card.task
        return model.with_card(model.card.replace(preprocessing=preprocessing, task=task))


_ROWS = {network.name: network for network in networks.NETWORKS}
_PHOTOS = "imagenet/images"
_MOBILENET = Network(
    "mobilenet-0.25",
    "other",
    "models/onnx/mobilenet-v1-0.25-128/mobilenet_v1_0.25_128.onnx",
    {"mean": (127.5,), "std": (127.5,), "channels": "rgb", "resize": "crop"},
)
_CENTRE = {"crop_fraction": 0.875, "interpolation": "area"}
_LETTERBOX = {"resize": "letterbox", "pad_value": 114, "pad_anchor": "top-left"}
CASES = (
    Case(_ROWS["resnet18"], (_PHOTOS, 5), ("imagenet", 1), "top1", (0.96, 1)),
    Case(_MOBILENET, (_PHOTOS, 5), ("imagenet", 1), "top1", (0.85, 0.012), _CENTRE),
    Case(_ROWS["yolo-fastest-1.1"], (_PHOTOS, 8), ("coco", 1), "ap50", (0, 0.015)),
    Case(_ROWS["yolox-nano"], (_PHOTOS, 8), ("coco", 1), "ap50", (0, 0.025), _LETTERBOX),
    Case(_ROWS["enet"], ("camvid/train", 31), ("camvid/val", 25), None, (0.97, 1)),
)
_FOUR_BITS, _FOUR_BIT_GOAL = "netkiln, 4-bit weights", (0, 0.03)


def _netkiln(model: netkiln.Model, samples: Sequence[Sample], **options: int) -> netkiln.Model:
    return netkiln.quantize(model, "int8", samples, verify=False, **options)


def _onnxruntime(model: netkiln.Model, samples: Sequence[Sample], *, tuned: bool) -> netkiln.Model:
    workload = Workload(model)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(workload.onnx)
        feeds = (workload.feeds(sample.inputs) for sample in samples)
        return netkiln.load(quantize_with_onnxruntime(Path(folder), feeds, tuned=tuned)).with_card(model.card)


def _nncf(model: netkiln.Model, samples: Sequence[Sample]) -> netkiln.Model:
    import nncf

    from netkiln.passes import simplify

    workload = Workload(simplify(model))
    feeds = nncf.Dataset(list(samples), lambda sample: workload.feeds(sample.inputs))
    made = nncf.quantize(onnx.load_from_string(workload.onnx), feeds, subset_size=len(samples))
    return netkiln.load(made).with_card(model.card)


# name: (the package that --tools selects it by, the quantizer)
QUANTIZERS: dict[str, tuple[str, Callable[[netkiln.Model, Sequence[Sample]], netkiln.Model]]] = {
    "netkiln": ("netkiln", _netkiln),
    _FOUR_BITS: ("netkiln-4", partial(_netkiln, weight_bits=4)),
    "ONNX Runtime, defaults": ("onnxruntime", partial(_onnxruntime, tuned=False)),
    "ONNX Runtime, per channel": ("onnxruntime", partial(_onnxruntime, tuned=True)),
    "NNCF, defaults": ("nncf", _nncf),
}


def _photos(folder: str, stride: int) -> list[Path]:
    return find_images(networks.shared_path(f"data/{folder}"))[::stride]


class _Recorder(Engine):
    """Notes the class that an engine gives each photo or pixel."""

    def __init__(self, engine: Engine, *, has_classes: bool) -> None:
        super().__init__(engine.model)
        self._engine, self._has_classes, self.answers = engine, has_classes, []

    def _run(self, inputs: list) -> list:
        outputs = self._engine(*inputs)
        if self._has_classes:
            self.answers.append(outputs[0].argmax(axis=1).astype(np.int16))
        return outputs

    def _trace(self, inputs: list, replace: dict) -> Iterator:
        return self._engine.trace(*inputs, replace=replace)


def _score(case: Case, model: netkiln.Model) -> tuple[np.ndarray, float | None]:
    """The class of each photo or pixel, and the metric."""
    engine, value = _Recorder(netkiln.compile(model), has_classes=case.metric != "ap50"), None
    if case.metric:
        value = netkiln.evaluate(engine, networks.shared_path(f"data/{case.scored[0]}")).metrics[case.metric]
    else:
        for sample in open_samples(_photos(*case.scored), model):
            engine(*sample.inputs)
    return np.array(engine.answers), value


def _rows(case: Case, tools: Sequence[str]) -> Iterator[tuple[list[str], bool]]:
    """Each row's cells, and whether it misses a goal."""
    model = case.load()
    samples, name = open_samples(_photos(*case.calibration), model), case.network.name
    expected, fp32 = _score(case, model)

    def metric(value: float | None) -> str:
        return "" if value is None else f"{case.metric} {value:.3f}"

    yield [name, "FP32", metric(fp32), "", ""], False
    for label, (tool, quantize) in QUANTIZERS.items():
        if tool not in tools or (label == _FOUR_BITS and name != "resnet18"):
            continue
        try:
            start = time.process_time()
            quantized = quantize(model, samples)
            seconds = time.process_time() - start
            answers, value = _score(case, quantized)
        except Exception as error:  # The peers' exceptions share no other base class.
            yield [name, label, f"failed: {str(error).splitlines()[0][:60]}", "", ""], tool.startswith("netkiln")
            continue
        agreement = float(np.mean(answers == expected)) if expected.size else None
        least, drop = _FOUR_BIT_GOAL if label == _FOUR_BITS else case.goal
        misses = (agreement is not None and agreement < least) or (value is not None and fp32 - value > drop + 1e-9)
        cells = [name, label, metric(value), "" if agreement is None else f"{agreement:.3f}", f"{seconds:.0f}"]
        yield cells, misses and tool.startswith("netkiln")


def main(arguments: list[str] | None = None) -> int:
    names = [case.network.name for case in CASES]
    tools = list(dict.fromkeys(tool for tool, _ in QUANTIZERS.values()))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=names, default=names)
    parser.add_argument("--tools", nargs="+", choices=tools, default=tools)
    options, table, missed = parser.parse_args(arguments), sys.stdout, []
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("| Network | Quantizer | Score | Agrees with FP32 | CPU seconds to quantize |\n|---|---|---|---|---|")
    with redirect_stdout(sys.stderr):  # The peers print.
        for case in (case for case in CASES if case.network.name in options.networks):
            for cells, misses in _rows(case, options.tools):
                print(f"| {' | '.join(cells)} |", file=table, flush=True)
                missed += [f"{cells[0]} ({cells[1]})"] * misses
    if missed:
        print(f"\nShort of the goal: {', '.join(missed)}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
