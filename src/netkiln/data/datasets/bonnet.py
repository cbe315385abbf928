"""Bonnet's data.yaml: {train,valid,test}/{img,lbl}, with a map from grey values to classes."""

from pathlib import Path
from typing import Any

from netkiln.data.datasets.base import Classes, Dataset, Finding
from netkiln.data.datasets.mask_sets import Pair, mask_dataset
from netkiln.data.datasets.names import read_fields, yaml_files
from netkiln.data.datasets.pairing import pair
from netkiln.data.datasets.splits import split_of
from netkiln.data.images import image_size
from netkiln.data.listing import is_image
from netkiln.data.masks import IGNORE, MaskCode, read_stored
from netkiln.data.paths import children, locate, subfolders
from netkiln.errors import DataError
from netkiln.text import counted

_VOID = 255
_DUMMY_SHAPE = (100, 100)


def read(path: Path) -> Dataset | None:
    for file in yaml_files(path):
        if {"label_map", "label_remap"} <= read_fields(file).keys():
            return read_dataset(file)
    return None


def has_layout(folder: Path) -> bool:
    return any({"img", "lbl"} <= subfolders(split).keys() for split in subfolders(folder).values())


def read_dataset(file: Path, root: Path | None = None, *, keep_void: bool = False) -> Dataset:
    """`root` replaces the file's data_dir. With `keep_void`, the classes are all those of the network's outputs."""
    written = root or str(read_fields(file).get("data_dir", ""))
    root = root or locate(str(written), file) or file.parent
    parts = [subfolders(folder) for folder in subfolders(root).values()]
    # Not recursive: Bonnet keeps a lossy cache in img/remap and lbl/remap.
    images, masks = (
        [entry for part in parts if name in part for entry in children(part[name]) if is_image(entry)]
        for name in ("img", "lbl")
    )
    if not images:
        raise DataError(f"{file}: data_dir {written} holds no train/img, valid/img or test/img with images")
    meaning = _meaning(file, keep_void)
    pairing = pair(root, images, masks)
    pairs = [(image, mask, split_of(image, root)) for image, mask in pairing.pairs]
    findings = list(pairing.findings("mask"))
    if dummies := {entry for entry in pairs if _is_dummy(entry)}:
        problem = f"holds {counted(len(dummies), 'dummy label')}, as for Cityscapes' test images, which are left out"
        findings.append(Finding(min(dummies)[1].parent, "missing", problem, fatal=False))
    return mask_dataset(file, "Bonnet", [entry for entry in pairs if entry not in dummies], findings, meaning)


def read_pair(file: Path, image: Path, mask: Path) -> Dataset:
    """One image and its label, under the file's label maps."""
    return mask_dataset(file, "Bonnet", [(image, mask, "test")], [], _meaning(file, keep_void=False))


def read_classes(file: Path) -> Classes:
    """One for each of the network's outputs."""
    return _meaning(file, keep_void=True)[0]


def void_class(file: Path) -> int | None:
    """The class that Bonnet's `cityscapes` loader gives no weight."""
    return _meaning(file, keep_void=True)[1].values.get(_VOID) if _has_void(read_fields(file)) else None


def _has_void(fields: dict[str, Any]) -> bool:
    return fields.get("name") == "cityscapes"


def _is_dummy(entry: Pair) -> bool:
    _, mask, split = entry
    try:
        if split != "test" or image_size(mask) != _DUMMY_SHAPE:
            return False
        return read_stored(mask).greys == [_VOID]
    except DataError:
        return False  # It becomes a finding when its sample is read.


def _meaning(file: Path, keep_void: bool) -> tuple[Classes, MaskCode]:
    fields = read_fields(file)
    try:
        values = {int(grey): int(fields["label_remap"][grey]) for grey in fields["label_map"]}
        if _has_void(fields) and not (keep_void and _VOID in values):
            values[_VOID] = IGNORE
        first_grey = {index: str(grey) for grey, index in reversed(values.items()) if index != IGNORE}
        greys = [first_grey[index] for index in range(len(first_grey))]
        bgr = [fields["color_map"][grey] for grey in greys] if "color_map" in fields else []
        colors = tuple((int(red), int(green), int(blue)) for blue, green, red in bgr)
        if not greys or not all(0 <= part <= 255 for color in colors for part in color):
            raise ValueError("no class, or a colour outside 0-255")
        names = tuple(str(fields["label_map"][grey]) for grey in greys)
    except (KeyError, ValueError, TypeError, AttributeError) as cause:
        raise DataError(
            f"{file}: label_map, label_remap and color_map do not fit together ({cause})",
            "Each needs the same grey values as keys, and label_remap must give the numbers from 0 up.",
        ) from cause
    return Classes(names, tuple(range(len(names))), file, colors=colors), MaskCode(values)
