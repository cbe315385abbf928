"""What SegNet's scripts show in windows, as files and in a browser."""

import sys
from pathlib import Path

import numpy as np
from typer import Exit

from netkiln.api.compile import compile
from netkiln.api.run import run
from netkiln.cli.legacy.command import Command
from netkiln.cli.legacy.flags import Arguments, leave_out, note
from netkiln.data.datasets import Sample
from netkiln.data.datasets.names import CAMVID
from netkiln.data.images import read_image
from netkiln.data.levels import pixels_for
from netkiln.data.masks import Color
from netkiln.errors import DataError, warn
from netkiln.evaluation.views import print_class_scores, print_metrics
from netkiln.files import FileNames
from netkiln.formats.caffe.reader import network_file
from netkiln.formats.caffe.training.data import listed_data, listed_masks
from netkiln.formats.caffe.training.phase import Phase, phase_of
from netkiln.jobs import Job, replacing
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.passes.sampling import with_dropout_masks
from netkiln.report.terminal import waiting
from netkiln.report.text import printable
from netkiln.running.encoding import encode_picture
from netkiln.running.pipeline import following
from netkiln.running.server import Address
from netkiln.running.views import print_results, stopping_like_ctrl_c
from netkiln.tasks import limits_for, task_of
from netkiln.tasks.conventions import preprocessing_of
from netkiln.tasks.draw import palette
from netkiln.tasks.segment.scoring import MaskScorer

_RESULTS = Path("segnet_results")
_CAMVID_CLASSES = 11


def test(given: Arguments) -> None:
    _score(given, phase_of(network_file(given["--model"]), "TEST"), samples=None)


def bayesian(given: Arguments) -> None:
    """As in the script, the batch size is the number of samples."""
    file = network_file(given["--model"])
    if (samples := file.batch("TEST")) < 2:
        raise DataError(f"{file.path} has a batch of 1, so it takes one sample", "Raise its batch size, such as to 8.")
    _score(given, phase_of(file, "TEST"), samples)


def webcam(given: Arguments) -> None:
    source, output, address = given.get("--video", "camera:0"), given.get("--output"), given.get("--serve")
    model = _model(given, "run", source, output=output, serve=address)
    if not (output or address):
        note("netkiln opens no window. To watch in a browser, add --serve 8090")
    with waiting("Compiling"):
        results = run(model, source, output, serve=address, force="--force" in given, threads=given.get("--threads", 1))
    if address:
        print(Address.of(address).notice, file=sys.stderr, flush=True)
    with stopping_like_ctrl_c(), following(results):
        if print_results(results, output, as_json=False):
            raise Exit(2)


def _model(given: Arguments, verb: str, *inputs: str | Path, **options: object) -> Model:
    """Prints the command, and loads its model with the colours that are asked for."""
    if not phase_of(network_file(given["--model"]), "TEST").data.type.endswith("Data"):
        # What the scripts give a deploy file.
        options |= {"preprocess": "raw", "channels": "bgr"}
    command = Command(verb, given["--model"], *inputs, weights=given["--weights"], task="segment", **options)
    command.announce()
    model = command.model_options().load()
    count, colors = len(task_of(model).labels), model.card.colors
    if "--colours" in given:
        colors = _read_colours(given["--colours"], count)
    elif not colors and count == _CAMVID_CLASSES:
        colors = tuple(CAMVID.values())
    return model.with_card(model.card.replace(colors=palette(count, colors)))


def _read_colours(path: Path, count: int) -> tuple[Color, ...]:
    rgb = read_image(path)
    if min(rgb.shape[:2]) != 1 or max(rgb.shape[:2]) < count:
        raise DataError(
            f"{path} is {rgb.shape[1]}x{rgb.shape[0]}, and is no table of colours for {count} classes",
            "SegNet's are 256x1, and their pixel N is the colour of class N.",
        )
    return tuple((red, green, blue) for red, green, blue in rgb.reshape(-1, 3).tolist())


def _score(given: Arguments, phase: Phase, samples: int | None) -> None:
    data = listed_masks(given["--data"], phase) if "--data" in given else listed_data(phase, phase)
    # The split is named after the phase that the list was read for.
    listed = [sample for sample in data.samples if sample.split == "train"][: given.get("--iter")]
    model = _model(given, "run", data.path, samples=samples) if samples else _model(given, "eval", data=data.path)
    if data.task != "segment" or len(data.classes) != len(task_of(model).labels):
        raise DataError(f"{data.path} has no masks of the {len(task_of(model).labels)} classes of {given['--model']}")
    for finding in data.findings:
        warn(str(finding))
    passes = task_of(model).many_passes(model, limits_for(model), samples=samples)
    with waiting("Compiling"):
        engine = compile(with_dropout_masks(model) if samples else model, threads=given.get("--threads", 1))
    pictures, scorer = _Pictures(given, model), MaskScorer(data.classes.names, np.arange(len(data.classes)))
    for sample in listed:
        photo, truth = sample.read_photo()
        if fault := truth.fault:
            leave_out(fault, given)
            continue
        assert photo is not None
        pixels = pixels_for(photo, preprocessing_of(model))
        prediction, variance = passes(engine, pixels)() if passes else (engine.predict(photo), None)
        scorer.add(prediction, truth)
        assert prediction.mask is not None and truth.mask is not None
        pictures.write(sample, prediction.mask, truth.mask, variance)
        print(f"Processed:  {printable(sample.name)}", flush=True)
    if not scorer.counts.any():
        raise DataError(f"{data.path}: no image can be scored, out of {len(listed):,}")
    scores = scorer.scores()
    print_class_scores(scores.classes, "segment")
    print_metrics(scores.metrics, scorer.headline)
    note(f"the pictures are in {pictures.folder}")
    print("Success!")


class _Pictures:
    def __init__(self, given: Arguments, model: Model) -> None:
        self.folder: Path = given.get("--output", _RESULTS)
        self._job, self._force, self._names = model.job, "--force" in given, FileNames()
        # Black comes last, for the pixels that have no class.
        self._colors = np.array([*model.card.colors, (0, 0, 0)], np.uint8)

    def write(self, sample: Sample, mask: Array, truth: Array, variance: Array | None) -> None:
        last = len(self._colors) - 1
        pictures = {"segmentation": self._colors[np.minimum(mask, last)], "truth": self._colors[truth]}
        if variance is not None:
            # As in the script, black is the image's most uncertain pixel.
            pictures["uncertainty"] = np.rint(255 - 255 * variance / (variance.max() or 1)).astype(np.uint8)
        stem = self._names.take(sample.path.stem if sample.row is None else f"{sample.row:06}")
        for kind, picture in pictures.items():
            path, job = self.folder / f"{stem}_segnet_{kind}.png", Job.of(self._job, sample.path)
            with replacing(path, job, force=self._force) as partial:
                encode_picture(partial, picture)
