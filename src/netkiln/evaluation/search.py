"""Finds a model's preprocessing by scoring the usual conventions, in rounds that drop the poor ones early."""

import math
from collections.abc import Sequence

from netkiln.data.datasets import Sample
from netkiln.data.datasets.splits import spread
from netkiln.evaluation.scoring import Exam, Trial, take_exam
from netkiln.formats.evidence import settle
from netkiln.model import Model, Preprocessing
from netkiln.tasks import scorer_of
from netkiln.tasks.conventions import as_flags, preprocessing_of

_TORCH_MEAN, _TORCH_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
_CAFFE_MEAN = (103.939, 116.779, 123.68)
_SCALES = (((0,), (255,)), ((127.5,), (127.5,)), ((0,), (1,)))
# (channels, mean, std), the commonest first, which also settles ties.
_COLOR = (
    *((order, mean, std) for mean, std in _SCALES for order in ("rgb", "bgr")),
    ("rgb", _TORCH_MEAN, _TORCH_STD),
    ("bgr", _TORCH_MEAN[::-1], _TORCH_STD[::-1]),
    ("bgr", _CAFFE_MEAN, (1,)),
    ("rgb", _CAFFE_MEAN[::-1], (1,)),
    ("bgr", _CAFFE_MEAN, (58.8,)),  # Caffe's MobileNet and DenseNet: scale 0.017
)
# The last is PyTorch's MNIST example.
_GREY = tuple(("gray", mean, std) for mean, std in (*_SCALES, ((33.3,), (78.6,))))
_FINALISTS = 3


def search_preprocessing(exam: Exam, samples: Sequence[Sample]) -> tuple[Preprocessing, tuple[Trial, ...]]:
    """The best preprocessing, and each one's last trial, best first."""
    scorer = scorer_of(exam.dataset.task)
    few, many = (spread(samples, count) for count in scorer.rounds)
    trials: dict[Preprocessing, Trial] = {}

    def play(choices: list[Preprocessing], images: Sequence[Sample]) -> list[Preprocessing]:
        untried = [choice for choice in choices if choice not in trials or trials[choice].samples < len(images)]
        if untried:
            stage = f"Trying {len(untried)} conventions"
            tallies = take_exam(exam, images, [_as_flags_give(exam.model, choice) for choice in untried], stage)
            for choice, tally in zip(untried, tallies, strict=True):
                score = tally.scorer.scores().metrics[scorer.headline]
                trials[choice] = Trial(as_flags(choice), len(images), 0.0 if math.isnan(score) else score)
        return sorted(trials, key=lambda choice: (-trials[choice].samples, -trials[choice].score))

    # Flags change these four fields and leave the rest of a Card's preprocessing alone, so the search does too.
    base = exam.model.card.preprocessing or Preprocessing()
    is_grey = next(iter(exam.model.input_shapes.values()))[1] == 1
    first_resize, second_resize = scorer.resizes
    conventions = [
        base.replace(channels=channels, mean=mean, std=std, resize=first_resize)
        for channels, mean, std in (_GREY if is_grey else _COLOR)
    ]
    finalists = play(conventions, few)[:_FINALISTS]
    best = play(finalists, many)[0]
    ranking = play([best.replace(resize=second_resize)], many)
    return _as_flags_give(exam.model, ranking[0]), tuple(trials[choice] for choice in ranking)


def _as_flags_give(model: Model, choice: Preprocessing) -> Preprocessing:
    """With the padding that a recognised family of detectors gets."""
    flags = {f"preprocessing.{name}": getattr(choice, name) for name in ("channels", "mean", "std", "resize")}
    # Every convention is in 0-255 units, also for deeper photos.
    flags["preprocessing.white_level"] = choice.white_level or "auto"
    return preprocessing_of(settle(model, [("flags", flags)]))
