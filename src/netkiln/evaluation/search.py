"""Finds a model's preprocessing by scoring the usual ones."""

import math
from collections.abc import Sequence

from netkiln.data.datasets import Sample
from netkiln.data.datasets.splits import spread
from netkiln.errors import UsageError
from netkiln.evaluation.scoring import PreprocessingTrial, ScoringSetup, score_samples
from netkiln.formats.evidence import settle
from netkiln.model import Model, Preprocessing
from netkiln.tasks import scorer_of, task_of
from netkiln.tasks.conventions import PRESETS, as_flags, preprocessing_of

_FIGURES = {name: (fields["mean"], fields["std"]) for name, (fields, _) in PRESETS.items()}
_TORCH_MEAN, _TORCH_STD = _FIGURES["imagenet"]
_CAFFE_MEAN, _ = _FIGURES["caffe"]
_SCALES = _FIGURES["unit"], _FIGURES["signed"], _FIGURES["raw"]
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


def best_preprocessing(
    setup: ScoringSetup, samples: Sequence[Sample]
) -> tuple[Preprocessing, tuple[PreprocessingTrial, ...]]:
    """The best preprocessing, and each one's last trial, best first. Rounds drop the poor ones early."""
    scorer = scorer_of(setup.task)
    few, many = (spread(samples, count) for count in scorer.rounds)
    trials: dict[Preprocessing, PreprocessingTrial] = {}

    def play(choices: list[Preprocessing], images: Sequence[Sample]) -> list[Preprocessing]:
        untried = [choice for choice in choices if choice not in trials or trials[choice].samples < len(images)]
        if untried:
            stage = f"Trying {len(untried)} conventions"
            tallies = score_samples(setup, images, [_as_flags_give(setup.model, choice) for choice in untried], stage)
            for choice, tally in zip(untried, tallies, strict=True):
                score = tally.scorer.scores().metrics[scorer.headline]
                score = score if not math.isnan(score) else 0.0 if scorer.direction > 0 else math.inf
                trials[choice] = PreprocessingTrial(as_flags(choice), len(images), score)
        return sorted(trials, key=lambda choice: (-trials[choice].samples, -scorer.direction * trials[choice].score))

    # Flags change these four fields and leave the rest of a Card's preprocessing alone, so the search does too.
    base = setup.model.card.preprocessing or Preprocessing()
    is_grey = next(iter(setup.model.input_shapes.values()))[1] == 1
    first_resize, second_resize = scorer.resizes
    conventions = [
        base.replace(channels=channels, mean=mean, std=std, resize=first_resize)
        for channels, mean, std in (_GREY if is_grey else _COLOR)
    ]
    finalists = play([choice for choice in conventions if _is_decodable(setup.model, choice)], few)[:_FINALISTS]
    best = play(finalists, many)[0]
    ranking = play([best.replace(resize=second_resize)], many)
    return _as_flags_give(setup.model, ranking[0]), tuple(trials[choice] for choice in ranking)


def _is_decodable(model: Model, choice: Preprocessing) -> bool:
    """An image is read back by the inverse of its preprocessing, which the last layers may rule out."""
    try:
        task_of(model.with_card(model.card.replace(preprocessing=choice)))
    except UsageError:
        return False
    return True


def _as_flags_give(model: Model, choice: Preprocessing) -> Preprocessing:
    """With the padding that a recognised family of detectors gets."""
    flags = {f"preprocessing.{name}": getattr(choice, name) for name in ("channels", "mean", "std", "resize")}
    # Every convention is in 0-255 units, also for deeper photos.
    flags["preprocessing.white_level"] = choice.white_level or "auto"
    return preprocessing_of(settle(model, [("flags", flags)]))
