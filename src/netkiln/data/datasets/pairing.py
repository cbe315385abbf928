"""Pairs images with their label files by name, wherever the two are kept."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from pathlib import Path

from netkiln.data.datasets.base import Finding
from netkiln.data.datasets.splits import split_of
from netkiln.errors import DataError

# How many of the folders above a file tell it from its namesakes.
_DEPTH = 6
_IMAGE_FOLDERS = {"images", "image", "img", "imgs", "jpegimages"}
_Names = tuple[str, ...]


@dataclass(frozen=True)
class Pairing:
    pairs: list[tuple[Path, Path]]
    lone_images: list[Path]
    lone_labels: list[Path]

    def findings(self, noun: str) -> tuple[Finding, ...]:
        lone_images = (Finding(image, "missing", f"has no {noun}") for image in self.lone_images)
        return (*lone_images, *without_image(self.lone_labels))


def without_image(labels: Iterable[Path]) -> tuple[Finding, ...]:
    return tuple(Finding(label, "missing", "has no image") for label in labels)


def pair(
    root: Path, images: Iterable[Path], labels: Iterable[Path], stem: Callable[[Path], str] = lambda path: path.stem
) -> Pairing:
    """Partners share a split and a stem. Where several do, they are those with the most folder names in common."""
    groups: dict[tuple[str, str], tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
    for side, files in enumerate((images, labels)):
        for file in files:
            groups[split_of(file, root), stem(file).casefold()][side].append(file)
    subsets = cache(lambda folder: _subsets(folder.relative_to(root).parts[-_DEPTH:]))
    pairs = [found for sides in groups.values() for found in _partners(*sides, subsets)]
    # A frame of clip1 that lacks its label does not get the label of a frame that clip2 lacks.
    homes = {(image.parent, label.parent) for image, label in pairs}
    clips = {name for left, right in homes for name in set(left.parts) & set(right.parts)}
    crossed = {(left, right) for left, right in homes if _only(left, right) & clips and _only(right, left) & clips}
    pairs = [(image, label) for image, label in pairs if (image.parent, label.parent) not in crossed]
    taken = {file for found in pairs for file in found}
    lone = ([file for sides in groups.values() for file in sides[side] if file not in taken] for side in (0, 1))
    return Pairing(_one_home_each(pairs, root), *lone)


def _one_home_each(pairs: list[tuple[Path, Path]], root: Path) -> list[tuple[Path, Path]]:
    """Masks, depth maps and plots are named like the photos. Those lie beside their labels, or under images/."""
    claims: dict[Path, list[Path]] = defaultdict(list)
    for image, label in pairs:
        claims[label].append(image)
    for label, images in claims.items():
        if len(images) > 1:
            beside = [image for image in images if image.parent == label.parent]
            usual = [image for image in images if _IMAGE_FOLDERS & set(map(str.lower, image.relative_to(root).parts))]
            first, *others = claims[label] = beside or usual or images
            if rival := next((image for image in others if image.parent != first.parent), None):
                raise DataError(f"{label} may label {first} or {rival}", "Name the photos' folder images.")
    return [(image, label) for image, label in pairs if image in claims[label]]


def _only(folder: Path, other: Path) -> set[str]:
    return set(folder.parts) - set(other.parts)


def _subsets(names: _Names) -> list[_Names]:
    """Largest first."""
    return [chosen for size in range(len(names), -1, -1) for chosen in combinations(sorted(set(names)), size)]


def _partners(
    images: list[Path], labels: list[Path], subsets: Callable[[Path], list[_Names]]
) -> Iterator[tuple[Path, Path]]:
    """The namesakes that are each other's nearest. Looking up sets of folder names spares comparing all with all."""
    if len(images) * len(labels) < 2:
        yield from zip(images, labels, strict=False)
        return
    of_images, of_labels = ({names for file in side for names in subsets(file.parent)} for side in (images, labels))
    shared = of_images & of_labels

    def most_shared(file: Path) -> list[_Names]:
        found = [names for names in subsets(file.parent) if names in shared]
        return [names for names in found if len(names) == len(found[0])]

    owners: dict[_Names, list[Path]] = defaultdict(list)
    for label in labels:
        for names in most_shared(label):
            owners[names].append(label)
    for image in images:
        nearest = list(dict.fromkeys(label for names in most_shared(image) for label in owners[names][:2]))
        if len(nearest) > 1:
            raise DataError(
                f"{image} has two label files, {nearest[0]} and {nearest[1]}",
                "Move one set of labels out of the data set, or give a list file of images and labels.",
            )
        yield from ((image, label) for label in nearest)
