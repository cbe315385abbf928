import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import netkiln
from netkiln.compress.fp16 import repair_fp16
from netkiln.engines.cuda import CudaEngine, answers, graphs
from netkiln.engines.cuda.pixels import preprocessor
from netkiln.errors import ModelError, NetkilnWarning, UsageError
from netkiln.model import Decoding, Preprocessing
from netkiln.tasks import limits_for
from netkiln.tasks.placement import place
from netkiln.tasks.preprocess import preprocess
from netkiln.tasks.samples import seeded_samples

from support import assert_close, shared, toys
from support.detectors import small_detector
from support.gpu import StandInGpu, run_without_values
from support.heads import DETECTORS, Detector, as_rows, assert_same_boxes, expected_boxes, photo

CALLS = graphs.WARM_UP_CALLS + 2


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return netkiln.load(small_detector(tmp_path_factory.mktemp("cfg")), random_weights=True)


def tensors(model, count):
    return [sample.inputs[0] for sample in seeded_samples(model, count)]


@pytest.mark.slow
def test_replays_follow_their_inputs_and_earlier_results_stay(any_gpu, detector):
    engine, inputs = netkiln.compile(detector, "cuda"), tensors(detector, CALLS)
    results = [engine(x) for x in inputs]
    assert len(engine.graphs) == 1
    reference = netkiln.compile(detector, "reference")
    for x, outputs in zip(inputs, results, strict=True):
        for actual, expected in zip(outputs, reference(x), strict=True):
            assert_close(actual, expected)


def test_one_engine_serves_several_threads(any_gpu, detector):
    engine, inputs = netkiln.compile(detector, "cuda"), tensors(detector, 24)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(engine, inputs))
    assert len(engine.graphs) == 1
    for outputs, expected in zip(together, map(netkiln.compile(detector, "reference"), inputs), strict=True):
        assert_close(outputs[0], expected[0])


def test_shapes_that_take_turns_keep_their_own_answers(any_gpu, detector):
    engine, eager = (netkiln.compile(detector, "cuda", cuda_graph=wanted) for wanted in (True, False))
    batch = np.concatenate(tensors(detector, 3))
    limits = limits_for(detector, 0.3, None, None)
    for seed in range(CALLS):
        photos = [photo(50, 40, seed), photo(31, 70, seed)]
        waiting = [engine.submit(rgb, limits) for rgb in photos]
        assert_close(engine(batch)[0], netkiln.compile(detector, "reference")(batch)[0])
        for rgb, pending in zip(photos, waiting, strict=True):
            assert_same_boxes(as_rows(pending().boxes), as_rows(eager.predict(rgb, score=0.3).boxes))
    assert (len(engine.graphs), len(eager.graphs)) == (3, 0)


def test_graphs_share_one_pool_and_old_shapes_make_way(monkeypatch):
    monkeypatch.setattr(graphs, "MOST_SHAPES", 2)
    engine = CudaEngine(toys.color_classifier(), StandInGpu())
    engine.predict(photo(30, 30))
    for width in (10, 11, 12):
        for _ in range(CALLS):
            assert engine.predict(toys.plain("green", width)).classes[0].label == "green"
    assert [graph.replays for graph in engine.gpu.graphs] == [2, 2, 2]
    assert engine.gpu.graphs[0].pool == engine.gpu.graphs
    assert len(engine.graphs) == 2


def test_a_failed_capture_warns_once_with_its_first_cause_and_goes_on(monkeypatch):
    def capture(*_):
        try:
            raise RuntimeError("operation not permitted when stream is capturing\nCompile with ...")
        finally:
            raise RuntimeError("operation failed due to a previous error during capture")

    engine = CudaEngine(toys.color_classifier(), StandInGpu())
    monkeypatch.setattr(engine.gpu, "capture", capture)
    with pytest.warns(NetkilnWarning, match="runs without: operation not permitted when stream is capturing$") as seen:
        answers = [engine.predict(toys.plain("blue", width)) for width in (10, 11) * CALLS]
    assert len(seen) == 1
    assert {answer.classes[0].label for answer in answers} == {"blue"}


@pytest.mark.parametrize(
    ("key", "flag", "enabled"),
    [("", None, True), ("=0", None, False), ("=1", None, True), ("=0", True, True), ("=1", False, False)],
)
def test_the_flag_overrides_the_cfg(stand_in, tmp_path, key, flag, enabled):
    model = netkiln.load(small_detector(tmp_path, net=key and f"use_cuda_graph{key}"), random_weights=True)
    assert netkiln.compile(model, "cuda", cuda_graph=flag).graphs.enabled == enabled


@pytest.mark.parametrize("name", DETECTORS)
def test_boxes_decoded_in_the_graph_follow_each_familys_formulas(any_gpu, name):
    engine = netkiln.compile(DETECTORS[name].model(), "cuda")
    for score in np.linspace(0.3, 0.5, CALLS):
        boxes = engine.predict(photo(200, 100), score=score, iou=0.45, max_boxes=5000).boxes
    assert len(engine.graphs) == 1
    assert_same_boxes(as_rows(boxes), expected_boxes(DETECTORS[name], (200, 100), score, 0.45))


def test_no_box_is_lost_where_more_pass_than_come_back(any_gpu, monkeypatch):
    monkeypatch.setattr(answers, "CANDIDATES", 20)
    engine, expected = netkiln.compile(DETECTORS["yolo"].model(), "cuda"), DETECTORS["yolo"]
    expected = expected_boxes(expected, (96, 64), 0.4, 0.45)
    assert len(expected) > 20
    assert_same_boxes(as_rows(engine.predict(photo(96, 64), score=0.4).boxes), expected)
    assert_same_boxes(as_rows(engine.predict(photo(96, 64), score=0.4, max_boxes=5).boxes), expected[:5])


@pytest.mark.parametrize(
    ("boxes", "fields"), [("center", (0.5, 0.375, 0.5, 0.25)), ("corners", (0.25, 0.25, 0.75, 0.5))]
)
def test_boxes_as_fractions_of_the_input(any_gpu, boxes, fields):
    output = np.zeros((1, 5, 21), np.float32)
    output[0, :, 3] = (*fields, 0.9)
    decoding = Decoding(layout="yolov8", classes=1, boxes=boxes, units="fractions")
    (box,) = netkiln.compile(Detector(decoding, [output]).model(), "cuda").predict(photo(96, 64)).boxes
    assert box.xyxy == pytest.approx((24, 16, 72, 32))


@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_nan_and_infinity_are_errors(any_gpu, value, name):
    broken = [np.where(output > 2, value, output) for output in DETECTORS["yolo"].outputs]
    with pytest.raises(ModelError, match=f"holds {name}"):
        netkiln.compile(Detector(DETECTORS["yolo"].decoding, broken).model(), "cuda").predict(photo(9, 9))


def test_a_mask_comes_back_as_one_byte_a_pixel():
    engine, mask = CudaEngine(toys.color_segmenter(), StandInGpu()), toys.stripes(2, 0, 1)
    for _ in range(CALLS):
        np.testing.assert_array_equal(engine.predict(toys.painted(mask)).mask, mask)
    assert engine.gpu.downloaded[-1].nbytes == mask.size


@pytest.mark.parametrize("interpolation", ["linear", "darknet", "area"])
@pytest.mark.parametrize("size", [(101, 67), (9, 14), (80, 11), (1, 1)])
@pytest.mark.parametrize(
    "fields",
    [
        {"channels": "bgr", "mean": (100, 110, 120), "std": (2, 3, 4)},
        {"resize": "letterbox", "pad_value": 114},
        {"resize": "letterbox", "pad_anchor": "top-left", "channels": "gray"},
        {"resize": "crop"},
        {"resize": "crop", "crop_fraction": 0.875},
    ],
)
def test_preprocessing_on_the_device_is_within_a_level_of_the_hosts(interpolation, size, fields):
    preprocessing, rgb = Preprocessing(interpolation=interpolation, **fields), photo(*size)
    expected, placement = preprocess(rgb, preprocessing, (32, 24))
    (actual,) = preprocessor(preprocessing, placement, torch.device("cpu"))(torch.from_numpy(rgb))
    exact = interpolation == "darknet" and preprocessing.channels != "gray"
    np.testing.assert_allclose(actual, expected, atol=1e-3 if exact else 1.001)
    assert actual.is_contiguous(memory_format=torch.channels_last)


def test_fp16_runs_in_halves(any_gpu, detector):
    half = repair_fp16(detector, seeded_samples(detector, 2)).model
    engine, (x,) = netkiln.compile(half, "cuda"), tensors(detector, 1)
    for _ in range(CALLS):
        outputs = engine(x)
    assert outputs[0].dtype == np.float32
    assert_close(outputs[0], netkiln.compile(detector, "reference")(x)[0], 1e-2)
    assert np.dtype(np.float16) in {array.dtype for _, (array,) in engine.layers([x], {})}


def test_a_trace_gives_the_folded_layers(any_gpu, detector):
    (x,) = tensors(detector, 1)
    expected = dict(netkiln.compile(detector, "reference").trace(x))
    engine = netkiln.compile(detector, "cuda")
    traced = dict(engine.trace(x))
    assert_close(traced["conv_1_leaky"], expected["conv_1_leaky"])
    changed = dict(engine.trace(x, replace={"conv_0_leaky": 0 * expected["conv_0_leaky"]}))
    assert np.ptp(changed["conv_1_leaky"], axis=(2, 3)).max() == 0


def test_a_wrong_shape_is_refused(stand_in, detector):
    with pytest.raises(UsageError, match="has shape"):
        netkiln.compile(detector, "cuda")(np.zeros((2, 3, 8, 8), np.float32))


def assert_can_be_captured(model):
    """On the meta device, a tensor that was left on the host is an error too."""
    engine = CudaEngine(model, StandInGpu(device="meta"))
    function = engine.photo_function(place((640, 480), model.card.preprocessing, model.size))
    rgb = torch.empty((480, 640, 3), dtype=torch.uint8, device="meta")
    warm = function(rgb)
    shapes = [tuple(output.shape) for output in run_without_values(function, [rgb])]
    assert shapes == [tuple(output.shape) for output in warm]
    assert all(type(length) is int for shape in shapes for length in shape)


def test_the_captured_function_has_static_shapes_and_reads_nothing_back(detector):
    for model in (detector, toys.color_segmenter(), toys.color_classifier()):
        assert_can_be_captured(model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("formats/darknet/yolov4-tiny.cfg", {}),
        ("formats/darknet/yolov2-tiny.cfg", {}),
        ("models/darknet/yolo-fastest-1.1/yolo-fastest-1.1.cfg", {}),
        ("models/onnx/yolox-nano/yolox_nano.onnx", {"task": "detect", "preprocess": "raw", "resize": "letterbox"}),
        ("models/caffe/enet-cityscapes/enet_deploy_final.prototxt", {"task": "segment", "preprocess": "raw"}),
    ],
)
def test_published_networks_can_be_captured(path, options):
    with warnings.catch_warnings(action="ignore", category=NetkilnWarning):
        assert_can_be_captured(netkiln.load(shared(path), **options))


@pytest.mark.parametrize(
    "spoiler",
    [lambda x: x * x.sum().item(), lambda x: x[x > 0], lambda x: x if x.any() else -x, lambda x: x + torch.tensor([1])],
)
def test_the_proof_fails_for_what_would_spoil_a_capture(spoiler):
    with pytest.raises(RuntimeError):
        run_without_values(spoiler, [torch.ones(3)])


def test_run_and_eval_take_the_engine(any_gpu, cli, tmp_path):
    toys.color_classifier().save(tmp_path / "colors.onnx")
    for number, name in enumerate([*toys.PRIMARIES] * 2):
        toys.save(tmp_path / "data" / name / f"{number}.png", toys.plain(name))
    ran = cli("run", tmp_path / "colors.onnx", tmp_path / "data", "--engine", "cuda", "--json")
    found = [json.loads(line)["classes"][0]["label"] for line in ran.out.splitlines()]
    assert found == sorted([*toys.PRIMARIES] * 2)
    options = "--data", tmp_path / "data", "--engine", "cuda", "--no-cuda-graph", "--json"
    assert json.loads(cli("eval", tmp_path / "colors.onnx", *options).out)["metrics"]["top1"] == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("verb", ["run", "profile"])
def test_without_a_gpu_the_error_says_so(cli, tmp_path, verb):
    toys.color_classifier().save(tmp_path / "colors.onnx")
    image = [toys.save(tmp_path / "red.png", toys.plain("red"))] if verb == "run" else []
    outcome = cli(verb, tmp_path / "colors.onnx", *image, "--engine", "cuda")
    assert outcome.code == 2
    assert "It needs an NVIDIA GPU" in outcome.err
    assert "Traceback" not in outcome.err
