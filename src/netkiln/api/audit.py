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
    """Decodes every image and label of a data set, counts its classes and sizes, and lists each problem.

    Args:
        data: The data set's folder, or the file that describes it.
        split: The one split to audit, such as "val". None audits them all.
        task: Which labels to read where the data has several kinds: "detect" for boxes, or "segment" for masks.
        anchors: How many anchors to fit to the boxes of `split`, or else of the training split. None fits none.
        size: The (width, height) of the network's input that the anchors are for. They are in its pixels.
        letterbox: Whether photos are letterboxed to that input. Otherwise they are stretched.
        threads: The threads that decode images.
        progress: Called as `progress(stage, done, total)` while it works.

    Returns:
        A report with each problem in `findings`, and `passed` if there is none. It also has the statistics of the
            `classes`, the commonest image `sizes`, and any fitted `anchors`.

    Raises:
        DataError: No data set can be read at that path. A faulty image or label is a finding, and raises nothing.

    Example:
        ```python
        for finding in netkiln.audit("labelled/").findings:
            print(finding)
        ```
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
