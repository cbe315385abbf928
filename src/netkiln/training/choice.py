"""The network that is trained where the user names none."""

import math
from dataclasses import dataclass
from pathlib import Path

from netkiln import zoo
from netkiln.data.datasets import LABELS, Dataset, has_labels, open_dataset
from netkiln.data.objects import Extras
from netkiln.errors import UnsupportedError, UsageError
from netkiln.files import StrPath
from netkiln.keywords import Keyword
from netkiln.task_names import TaskName
from netkiln.training.checkpoint import Checkpoint
from netkiln.training.data import divide
from netkiln.training.defaults import EPOCHS
from netkiln.training.prepare import require_trainable
from netkiln.training.results import BEST, LAST

# The zoo's networks for each task: the one that learns most in a short run, and the one that does better in a long one.
_NETWORKS: dict[TaskName, tuple[str, str | None]] = {
    "classify": ("mobilenetv4-small", "resnet18"),
    "segment": ("mobilenetv4-seg", "resnet18-seg"),
    "detect": ("mobilenetv4-det", None),
}
# Two Zen 3 cores train resnet18-seg on 8 windows of 224x224 a second. This machine is not timed, so that a command
# gives the same network everywhere.
_IMAGES_PER_MINUTE = 8 * 60
# A smaller data set needs as many steps as one of this size.
_FEWEST_IMAGES = 100


@dataclass(frozen=True)
class Choice:
    # A zoo name or a file, and the weights that are still to be loaded into it.
    model: str
    weights: Path | None
    # As it was given, or opened if the choice had to read it.
    data: StrPath | Dataset
    notices: tuple[str, ...] = ()


def choose_network(
    data: StrPath | Dataset,
    task: TaskName | None,
    splits: tuple[str | None, str | None],
    weights: Path | None,
    resumed: Checkpoint | None,
    minutes: float | None,
    *,
    on_gpu: bool,
) -> Choice:
    """That of the resumed run, else the one that the weights are part of, else the zoo's for the data and the time."""
    if resumed:
        model = _first_model(resumed)
        return Choice(model, None if weights and str(weights.resolve()) == model else weights, data)
    if weights and weights.suffix.lower() == ".onnx":
        return Choice(str(weights), None, data, (f"No model was named, so the network is that of {weights}.",))
    # A safetensors file is what the hub would have given.
    if weights and weights.suffix.lower() != ".safetensors":
        if not weights.exists():
            raise UsageError(f"{weights} does not exist")
        raise UsageError(
            f"{weights} is neither an ONNX file nor a run folder with {BEST}, so it does not say what to train",
            "Name the model that these weights belong to.",
        )
    dataset = _trainable_data(data, task)
    name, notice = zoo_network(dataset.task, len(divide(dataset, *splits)[0]), minutes, on_gpu=on_gpu)
    return Choice(name, weights, dataset, (notice,))


def _first_model(checkpoint: Checkpoint) -> str:
    advice = f"Name that model, or the {LAST} in the run's folder."
    if checkpoint.inputs is None or (model := checkpoint.inputs.model) is None:
        raise UsageError("the run's checkpoint does not say which model it began with", advice)
    if not (zoo.is_known(model) or Path(model).exists()):
        raise UsageError(f"the run began with {model}, which is gone", advice)
    return model


def _trainable_data(data: StrPath | Dataset, task: TaskName | None) -> Dataset:
    """The data set, with one kind of label that can be trained on. `task` chooses where it has several."""
    if task:
        require_trainable(task)
    dataset = data if isinstance(data, Dataset) else open_dataset(Path(data).expanduser(), task=task, wanted=Extras())
    if dataset.task not in _NETWORKS:
        raise UnsupportedError(
            f"{dataset.path} ({dataset.layout}) has {LABELS[dataset.task]}, which netkiln cannot train on",
            f"It trains on {', '.join(LABELS[name] for name in _NETWORKS)}.",
        )
    if task is None and not isinstance(data, Dataset):
        tasks = [name for name in _NETWORKS if name == dataset.task or has_labels(dataset.path, name)]
        if len(tasks) > 1:
            raise UsageError(
                f"{dataset.path} has both {' and '.join(LABELS[name] for name in tasks)}",
                f"Add {' or '.join(str(Keyword('load_options.task', name)) for name in tasks)}, or name a model.",
            )
    return dataset


def zoo_network(task: TaskName, images: int, minutes: float | None, *, on_gpu: bool) -> tuple[str, str]:
    """A zoo name, and a notice that says why. The larger network needs a GPU, or the time for a run of usual length."""
    small, large = _NETWORKS[task]
    enough = math.ceil(EPOCHS * max(images, _FEWEST_IMAGES) / _IMAGES_PER_MINUTE)
    if large is None:
        name, reason = small, ""
    elif on_gpu:
        name, reason = large, f", and there is a GPU. {small} is smaller and faster"
    elif minutes and minutes >= enough:
        name, reason = large, f", and {minutes:g} minutes are enough for it. {small} is smaller and faster"
    else:
        name, reason = small, f", and on a CPU the larger {large} is chosen only for {enough:,} minutes or more"
    return name, f"Chose {name}: the data has {LABELS[task]}{reason}. To train another network, name it as the model."
