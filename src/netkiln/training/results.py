"""What a training run tells its caller: the Plan before step one, its Status on the way, and the Training after."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from netkiln.data.datasets import Finding
from netkiln.data.masks import Color
from netkiln.files import StrPath
from netkiln.model.graph import Array
from netkiln.task_names import TaskName
from netkiln.tasks.results import Prediction
from netkiln.tasks.scoring import ClassResult, Confusion

# What a run folder holds.
BEST, LAST, CHECKPOINT, RECIPE = "best.onnx", "last.onnx", "checkpoint.safetensors", "recipe.yaml"
LOG, TENSORBOARD, SKIPPED, PAGE = "log.csv", "tensorboard", "skipped.txt", "report.html"

RunState = Literal["planned", "running", "finished", "interrupted", "failed"]


def or_best(source: StrPath) -> StrPath:
    """A run's folder stands for its best weights."""
    best = Path(source).expanduser() / BEST
    return best if best.is_file() else source


@dataclass(frozen=True)
class BatchMemory:
    batch: int
    bytes: int


@dataclass(frozen=True)
class Memory:
    """Estimates for one process, in bytes."""

    available: int
    needed: int
    # By the number of images in one pass.
    by_batch: tuple[BatchMemory, ...]
    largest_batch: int


@dataclass(frozen=True)
class Plan:
    model: str
    task: TaskName
    data: Path
    folder: Path | None
    # (width, height) of the Model's input, and of the windows that it is trained on.
    size: tuple[int, int]
    crop: tuple[int, int]
    labels: tuple[str, ...]
    train_images: int
    validation_images: int
    parameters: int
    trained_parameters: int
    # One of the two is None.
    steps: int | None
    minutes: float | None
    batch: int
    passes: int
    processes: int
    device: str
    precision: str
    memory: Memory
    # The metric that picks best.onnx.
    metric: str
    # The Recipe, as YAML.
    recipe: str
    notices: tuple[str, ...]
    # The faults for which files were left out.
    skipped: tuple[Finding, ...]
    teacher: str | None
    # False: the teacher alone teaches, and every score is agreement with it.
    labelled: bool


@dataclass(frozen=True)
class Point:
    """A row of the log. The loss is the mean since the row before; `metrics` is empty unless the Model was scored."""

    step: int
    epoch: float
    seconds: float
    rate: float
    loss: float
    metrics: dict[str, float]


@dataclass(frozen=True)
class Status:
    step: int
    epoch: float
    # The share of the run that is done.
    done: float
    # Smoothed over the last steps.
    loss: float
    rate: float
    images_per_second: float
    seconds_left: float
    # The latest and the best value of the Plan's metric. None before the first scoring.
    latest: float | None
    best: float | None


@dataclass(frozen=True)
class Example:
    name: str
    photo: Array
    truth: Prediction
    answer: Prediction


@dataclass(frozen=True)
class Training:
    plan: Plan
    # planned: a dry run. running: given to `watch` after each scoring. failed: given to it before the error is raised.
    state: RunState
    steps: int = 0
    epochs: float = 0.0
    seconds: float = 0.0
    # While stepping: scoring and saving are left out.
    images_per_second: float = 0.0
    # Steps that were passed over for a loss or gradient that was not finite.
    skipped_steps: int = 0
    skipped: tuple[Finding, ...] = ()
    # best.onnx, and its scores on the validation images.
    best: Path | None = None
    # None also where a resumed run found that best.onnx does not score what its checkpoint says.
    best_step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    classes: tuple[ClassResult, ...] = ()
    confusion: Confusion | None = field(default=None, repr=False, metadata={"json": False})
    history: tuple[Point, ...] = field(default=(), repr=False, metadata={"json": False})
    # Validation photos with best.onnx's answers, and a colour for each of the Plan's labels.
    examples: tuple[Example, ...] = field(default=(), repr=False, metadata={"json": False})
    colors: tuple[Color, ...] = field(default=(), repr=False, metadata={"json": False})


Watch = Callable[[Plan | Status | Training], None]


def no_watch(event: Plan | Status | Training) -> None:
    """The default: tell no one."""
