import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

from netkiln.cli.options import Data, Json, ModelOptions, parse_size, split_names

_INTERRUPTED = 130


@dataclass(frozen=True)
class TrainedOptions(ModelOptions):
    """The seed is the whole run's."""

    seed: Annotated[
        int | None, Option(min=0, help="The seed of all random choices. Default: the recipe's, else 0.")
    ] = None  # type: ignore[assignment]


@dataclass(frozen=True)
class StartOptions(TrainedOptions):
    """MODEL may be left out."""

    model: Annotated[
        str | None,
        Argument(metavar="MODEL", help="A model file or a zoo name. Default: chosen for --data and --minutes."),
    ] = None  # type: ignore[assignment]
    weights: Annotated[
        Path | None, Option(help="Start from a weights file, an ONNX file or a RUN. The last two need no MODEL.")
    ] = None
    random_weights: Annotated[
        bool, Option("--random-weights", help="Train from scratch if the zoo's weights cannot be fetched.")
    ] = False


@dataclass(frozen=True)
class RecipeOptions:
    """The Recipe's commonest fields. A recipe file can set them all."""

    epochs: Annotated[float | None, Option(metavar="N", help="Train for N passes over the data.")] = None
    steps: Annotated[int | None, Option(metavar="N", help="Train for N steps.")] = None
    minutes: Annotated[float | None, Option(metavar="N", help="Train for N minutes, scoring included.")] = None
    batch: Annotated[int | None, Option(metavar="N", help="Images per step, over all processes.")] = None
    passes: Annotated[int | None, Option(metavar="N", help="Split each batch into N parts, to save memory.")] = None
    rate: Annotated[float | None, Option("--rate", "--lr", metavar="R", help="The highest learning rate.")] = None
    optimizer: Annotated[
        Literal["adamw", "adam", "sgd", "nesterov"] | None, Option(help="Default: the recipe's, else adamw.")
    ] = None
    loss: Annotated[
        Literal["cross-entropy", "focal", "dice"] | None, Option(help="The loss of a classifier or segmenter.")
    ] = None
    class_weights: Annotated[
        Literal["none", "log", "median-frequency"] | None,
        Option(help="How to give rare classes more weight in the loss."),
    ] = None
    crop: Annotated[str | None, Option(metavar="WxH", help="Train on crops of this size.")] = None
    freeze: Annotated[
        list[str] | None, Option(metavar="NAMES", help="Layers not to train: names, patterns with *, or none.")
    ] = None
    average: Annotated[
        float | None, Option(metavar="D", help="Save a moving average of the weights, with a decay such as 0.99.")
    ] = None
    fit_anchors: Annotated[bool, Option("--fit-anchors", help="Fit a detector's anchors to the boxes first.")] = False
    teacher_weight: Annotated[
        float | None,
        Option(metavar="W", help="The weight of the teacher's loss, beside that of the labels. Default: 1."),
    ] = None
    temperature: Annotated[
        float | None, Option(metavar="T", help="Softens the teacher's class probabilities. Default: 2.")
    ] = None
    mixed_precision: Annotated[
        Literal["auto", "fp32", "bf16", "fp16"] | None,
        Option(help="The precision of training's arithmetic. Weights stay FP32."),
    ] = None

    def changes(self) -> dict[str, Any]:
        freeze = self.freeze and [name for name in split_names(self.freeze) if name != "none"]
        sections = {
            "optimizer": _given(kind=self.optimizer, rate=self.rate),
            "loss": _given(
                kind=self.loss,
                dice=0 if self.loss else None,
                class_weights=self.class_weights,
                fade=0 if self.class_weights else None,
            ),
            "distill": _given(weight=self.teacher_weight, temperature=self.temperature),
            "augment": _given(crop=parse_size(self.crop, "--crop")),
        }
        return {name: fields for name, fields in sections.items() if fields} | _given(
            epochs=self.epochs,
            steps=self.steps,
            minutes=self.minutes,
            batch=self.batch,
            passes=self.passes,
            freeze=freeze,
            average=self.average,
            fit_anchors=self.fit_anchors or None,
            precision=self.mixed_precision,
        )


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


@dataclass(frozen=True)
class RunOptions:
    """As the keywords of `netkiln.train`."""

    recipe: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Training settings: a YAML recipe, or an older tool's file, such as a Caffe solver."
        ),
    ] = None
    split: Annotated[str | None, Option(help="The part of the data to train on. Default: train.")] = None
    val_split: Annotated[str | None, Option(help="The part to score on. Default: val, else test.")] = None
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint in RUN.")] = False
    skip_bad: Annotated[bool, Option("--skip-bad", help="Leave out faulty files, and list them.")] = False
    dry_run: Annotated[bool, Option("--dry-run", help="Check the data, show the plan and its memory, and stop.")] = (
        False
    )
    memory: Annotated[float | None, Option(metavar="GB", help="The memory limit. Default: what is free.")] = None
    threads: Annotated[int | None, Option(min=1, help="CPU threads. Default: all cores.")] = None
    device: Annotated[
        str, Option(metavar="NAME", help="cpu, cuda, cuda:N, or mps for Apple's GPU. auto prefers cuda to cpu.")
    ] = "auto"


@contextmanager
def as_a_run() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise Exit(_INTERRUPTED) from None
    finally:
        if hardware := sys.modules.get("netkiln.training.hardware"):
            hardware.leave_process_group()


def train(
    source: StartOptions,
    settings: RecipeOptions,
    run: RunOptions,
    data: Data = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="RUN", help="The run's folder. Default: runs/MODEL-N or runs/DATA-N."),
    ] = None,
    teacher: Annotated[
        str | None, Option(metavar="MODEL", help="A trained model, or a run's folder, to distil from.")
    ] = None,
    images: Annotated[Path | None, Option(help="Photos without labels, in place of --data. Needs --teacher.")] = None,
    json: Json = False,
) -> None:
    """Train or fine-tune a model.

    It learns from a labelled data set, from a --teacher, or from both. The result is RUN/best.onnx. With no MODEL,
    netkiln chooses a pretrained network from its zoo, and says which.

    Example: netkiln train --data camvid --minutes 15 -o run
    """
    from netkiln.api.train import train
    from netkiln.report.terminal import print_json
    from netkiln.training.processes import is_first_process
    from netkiln.training.run_names import default_folder
    from netkiln.training.views import print_training, training_display

    options = source.arguments()
    weights, seed = options.pop("weights"), options.pop("seed")
    # The chosen network depends on the minutes, and the folder that is resumed must not.
    subject = source.model or (data and data.expanduser().resolve())
    folder = output if output or run.dry_run or not subject else default_folder(str(subject), resume=run.resume)
    with as_a_run(), training_display(show_plan=not run.dry_run) as display:
        result = train(
            source.model,
            data,
            folder,
            weights=weights,
            teacher=teacher,
            images=images,
            load_options=options,
            watch=display.watch,
            progress=display.progress,
            seed=seed,
            **vars(run),
            **settings.changes(),
        )
    if is_first_process():
        (print_json if json else print_training)(result)
