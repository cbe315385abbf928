"""Scores a Model during training as `evaluate` does, in float32, without touching the training state."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from netkiln.data.datasets import Dataset, Finding
from netkiln.data.datasets.splits import spread
from netkiln.data.objects import Extras
from netkiln.data.photo import Photo
from netkiln.engines.base import Engine
from netkiln.engines.torch import TorchNetwork
from netkiln.engines.torch.engine import full_float32
from netkiln.evaluation.scoring import ScoringSetup, score_samples
from netkiln.model import Model
from netkiln.model.graph import Array, attribute
from netkiln.model.recipe import Recipe
from netkiln.progress import Progress
from netkiln.tasks import limits_for, scorer_of
from netkiln.tasks.samples import prepare_image
from netkiln.tasks.scoring import Scores
from netkiln.training.results import Example


class OnDevice(Engine):
    def __init__(self, model: Model, device: torch.device) -> None:
        super().__init__(model)
        self._network, self._device = TorchNetwork(model).eval().requires_grad_(False).to(device), device

    def _run(self, inputs: list[Array]) -> list[Array]:
        with full_float32():
            return [output.cpu().numpy() for output in self._network(_as_batch(inputs[0], self._device))]

    def _trace(self, inputs: list[Array], replace: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        raise NotImplementedError("scoring reads outputs alone")


def score(
    model: Model, dataset: Dataset, recipe: Recipe, device: torch.device, progress: Progress
) -> tuple[Scores, list[Finding]]:
    """The scores, and the faults that kept images out of them."""
    assert model.card.preprocessing is not None
    limits = limits_for(model, usual=scorer_of(dataset.task).limits)
    dataset = replace(dataset, extras=Extras())  # Only plain boxes are trained.
    setup = ScoringSetup(OnDevice(model, device), model, dataset, np.arange(len(dataset.classes)), limits, progress)
    (tally,) = score_samples(setup, dataset.samples, [model.card.preprocessing], "Scoring")
    counts, left_out = tally.scorer.counts, [index for index in recipe.unscored if index < len(dataset.classes)]
    counts[left_out], counts[:, left_out] = 0, 0
    scores = tally.scorer.scores()
    if recipe.metric and (extra := tally.scorer.extra_metric(recipe.metric)) is not None:
        scores.metrics[recipe.metric] = extra
    return scores, [finding for finding in tally.findings if finding.fatal]


def with_measured_statistics(
    model: Model, photos: Sequence[Photo], batch: int, frozen: Sequence[str], device: torch.device
) -> Model:
    """A copy whose batch norms hold the mean of their statistics over these photos, preprocessed as for running."""
    network = TorchNetwork(model)
    network.train().requires_grad_(False).to(device)
    network.freeze(frozen)
    # The network only offers a moving average. Each batch's own statistics follow from how that moves.
    moving = [
        (network.tensor(weight), attribute(weight.node, "momentum", 0.9))
        for weight in network.weights
        if weight.role == "statistic"
    ]
    starts = [tensor.clone() for tensor, _ in moving]
    moves = [torch.zeros_like(tensor) for tensor in starts]
    batches = math.ceil(len(photos) / batch)
    for first in range(batches):
        images = np.concatenate([prepare_image(photo, model)[0] for photo in photos[first::batches]])
        with full_float32():
            network(_as_batch(images, device))
        for (tensor, _), start, move in zip(moving, starts, moves, strict=True):
            move += tensor - start
            tensor.copy_(start)
    for (tensor, momentum), start, move in zip(moving, starts, moves, strict=True):
        if momentum < 1:
            tensor += move / (batches * (1 - momentum))
            # Rounding must not take a variance below 0.
            tensor.copy_(torch.where((start >= 0) & (tensor < 0) & (tensor > -1e-3 * start), 0, tensor))
    return network.to_model()


def examples(model: Model, dataset: Dataset, device: torch.device) -> tuple[Example, ...]:
    engine, scorer, found = OnDevice(model, device), scorer_of(dataset.task), []
    for sample in spread(dataset.samples, scorer.examples):
        photo, truth = sample.read_photo()
        is_sound = not truth.fault
        if photo is not None and is_sound and (true := scorer.as_answer(truth, model.card.labels)):
            found.append(Example(sample.name, photo.viewable(), true, engine.predict(photo)))
    return tuple(found)


def _as_batch(images: Array, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(images).to(device, memory_format=torch.channels_last)
