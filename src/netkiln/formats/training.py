"""How a format hands its own training settings, data and snapshot files to `train`.

A format that has any gives its module a function

    def read_training(request: TrainingRequest) -> TrainingSetup
"""

from dataclasses import dataclass
from pathlib import Path

from netkiln.data.datasets import Dataset
from netkiln.formats import ReadOptions
from netkiln.model import Model
from netkiln.model.recipe import Recipe
from netkiln.model.snapshots import SnapshotWriter


@dataclass(frozen=True)
class TrainingRequest:
    """What the user named."""

    model: Path
    options: ReadOptions
    # Where it is given, it replaces the data that the format's files name.
    data: Path | None = None
    # A settings file that is not one of netkiln's recipes, such as a solver or Bonnet's train.yaml.
    settings: Path | None = None
    # Whether the run's length is given in minutes.
    timed: bool = False


@dataclass(frozen=True)
class TrainingSetup:
    """None leaves a part to netkiln: the Model to `load`, the data to `open_dataset`, the Recipe to the defaults."""

    model: Model | None = None
    # Taken as it is. The user's recipe file and flags are laid over it.
    recipe: Recipe | None = None
    # Its "train" split is trained on, and "val", else "test", is scored.
    data: Dataset | None = None
    snapshots: SnapshotWriter | None = None
    # Shown to the user before step one.
    notices: tuple[str, ...] = ()
    # The file that the starting weights come from, where the format finds it without being told.
    weights: Path | None = None
