"""`audit`: a labelled data set's statistics, and every problem in it."""

import dataclasses

from netkiln.auditing.anchors import fit_anchors
from netkiln.auditing.audit import Audit, audit_dataset
from netkiln.auditing.boxes import boxes_in
from netkiln.data.datasets import Dataset, open_dataset
from netkiln.data.datasets.splits import select
from netkiln.files import StrPath
from netkiln.model import Preprocessing
from netkiln.progress import Progress, no_progress
from netkiln.task_names import TaskName


def audit(
    data: StrPath | Dataset,
    *,
    split: str | None = None,
    task: TaskName | None = None,
    anchors: int | None = None,
    size: tuple[int, int] = (416, 416),
    letterbox: bool = False,
    threads: int = 2,
    progress: Progress = no_progress,
) -> Audit:
    """Decodes every image and label of every split, or of one. `task` chooses where there are boxes and masks.

    With `anchors`, that many are fitted to the training boxes, in the pixels of an input of `size` (width, height).
    """
    task = task or ("detect" if anchors is not None else None)
    dataset = data if isinstance(data, Dataset) else open_dataset(data, task=task)
    dataset = select(dataset, split) if split else dataset
    fit = None
    if anchors is not None:
        progress("Fitting anchors", 0, None)
        training = select(dataset, "train") if "train" in dataset.splits and not split else dataset
        fitting = Preprocessing(resize="letterbox" if letterbox else "stretch")
        fit = fit_anchors(boxes_in(training, size, fitting), anchors, size)
    return dataclasses.replace(audit_dataset(dataset, threads, progress), anchors=fit)
