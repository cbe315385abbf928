"""The Objective of each task."""

from netkiln.errors import UnsupportedError
from netkiln.task_names import TaskName
from netkiln.training.detection.objective import Detection
from netkiln.training.labelling import Classification, Segmentation
from netkiln.training.objective import Objective

_OBJECTIVES: dict[TaskName, type[Objective]] = {
    "classify": Classification,
    "segment": Segmentation,
    "detect": Detection,
}


def objective_for(task: TaskName) -> type[Objective]:
    if task not in _OBJECTIVES:
        raise UnsupportedError(f"netkiln cannot train a network to {task}")
    return _OBJECTIVES[task]
