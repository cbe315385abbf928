"""The images that a run trains on and is scored on, audited before step one."""

import dataclasses
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from netkiln.auditing.audit import Audit, audit_dataset
from netkiln.data.datasets import Dataset, Finding, Sample
from netkiln.data.datasets.splits import narrowed, select
from netkiln.errors import DataError
from netkiln.keywords import Keyword
from netkiln.progress import Progress
from netkiln.text import counted, storable

_FAULTS_SHOWN = 10
# Where the data has no validation split, one image in so many is held out, up to a limit.
_HOLD_OUT_ONE_IN = 10
_MOST_HELD_OUT = 2000


@dataclass(frozen=True)
class TrainingData:
    train: Dataset
    validation: Dataset
    # Of both together. Its class weights are those of the training images.
    audit: Audit
    skipped: tuple[Finding, ...]
    notices: tuple[str, ...]
    # False: `train` has no truth, that of `validation` is a teacher's answers, and the audit has no classes.
    labelled: bool = True

    @property
    def fingerprint(self) -> str:
        """Tells whether a resumed run sees the same images in the same order, wherever their folder is now."""
        names = "\n".join(f"{sample.path.name}#{sample.row}" for sample in self.train.samples)
        return hashlib.sha256(names.encode(errors="replace")).hexdigest()[:16]


def gather(
    dataset: Dataset, split: str | None, validation_split: str | None, *, skip_bad: bool, progress: Progress
) -> TrainingData:
    """Raises a DataError that names the faulty files, unless `skip_bad` leaves them out. Other splits are not read."""
    # A Card would hold such a name changed, and then no longer match the data.
    if name := next((name for name in dataset.classes.names if storable(name) != name), None):
        raise DataError(f"{dataset.path}: the name of class {name!r} is not UTF-8", "Rename its folder.")
    train, validation, notices = divide(dataset, split, validation_split)
    # The audit would report each image as its own duplicate.
    apart = () if validation is train else validation
    samples = [
        dataclasses.replace(sample, split=name) for name, part in (("train", train), ("val", apart)) for sample in part
    ]
    used = narrowed(dataset, samples, {sample.split for sample in (*train, *validation)})
    audit = audit_dataset(used, 2, progress)
    faults = tuple(finding for finding in audit.findings if finding.fatal)
    if faults and not skip_bad:
        more = [f"and {len(faults) - _FAULTS_SHOWN:,} more"] if len(faults) > _FAULTS_SHOWN else []
        raise DataError(
            str(faults[0]),
            *map(str, faults[1:_FAULTS_SHOWN]),
            *more,
            f"Nothing was trained. Mend the files, or add {Keyword('skip_bad', True)} to train without them.",
        )
    if mild := [finding for finding in audit.findings if not finding.fatal]:
        others = f" (`netkiln data` lists this and {len(mild) - 1:,} more)" if len(mild) > 1 else ""
        notices.append(f"{mild[0]}{others}")
    usable = [sample for place, sample in enumerate(samples) if place not in audit.unusable]

    def part(name: str, purpose: str) -> Dataset:
        if not (kept := tuple(sample for sample in usable if sample.split == name)):
            raise DataError(f"{dataset.path} has no usable image to {purpose}", *map(str, faults[:_FAULTS_SHOWN]))
        return dataclasses.replace(used, samples=kept, findings=())

    trained = part("train", "train on")
    return TrainingData(trained, part("val", "score on") if apart else trained, audit, faults, tuple(notices))


def divide(
    dataset: Dataset, split: str | None, validation_split: str | None
) -> tuple[Sequence[Sample], Sequence[Sample], list[str]]:
    splits = dataset.splits
    split = split or next((name for name in ("train", "trainval") if name in splits), None)
    if split:
        train = select(dataset, split).samples
    else:
        held = {"val", "test", validation_split}
        train = tuple(sample for sample in dataset.samples if sample.split not in held) or dataset.samples
    if validation_split:
        return train, select(dataset, validation_split).samples, []
    taken = {sample.split for sample in train}
    for name in ("val", "test"):
        if name in splits and name not in taken:
            notices = [] if name == "val" else ["The test split picks best.onnx, so its score there is a little high."]
            return train, select(dataset, name).samples, notices
    if len(train) < _HOLD_OUT_ONE_IN:
        return train, train, [f"With only {counted(len(train), 'image')}, scoring uses the training images."]
    # Evenly spaced, because data sets are sorted by class or by scene.
    every = max(_HOLD_OUT_ONE_IN, len(train) // _MOST_HELD_OUT)
    validation = train[every // 2 :: every]
    rest = [sample for place, sample in enumerate(train) if place % every != every // 2]
    return rest, validation, [f"The data has no validation split, so every {every}th image is held out for scoring."]
