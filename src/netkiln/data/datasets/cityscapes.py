"""Cityscapes as downloaded: leftImg8bit/ and gtFine/, with label ids or train ids."""

import re
from pathlib import Path

from netkiln.data.datasets.base import Classes, Dataset
from netkiln.data.datasets.mask_sets import mask_dataset
from netkiln.data.datasets.pairing import pair
from netkiln.data.datasets.splits import split_of
from netkiln.data.listing import IMAGE_SUFFIXES
from netkiln.data.masks import IGNORE, Color, MaskCode
from netkiln.data.paths import subfolders, walk

# The classes that the benchmark scores, in the order of their train ids: label id and colour.
_CLASSES: dict[str, tuple[int, Color]] = {
    "road": (7, (128, 64, 128)),
    "sidewalk": (8, (244, 35, 232)),
    "building": (11, (70, 70, 70)),
    "wall": (12, (102, 102, 156)),
    "fence": (13, (190, 153, 153)),
    "pole": (17, (153, 153, 153)),
    "traffic light": (19, (250, 170, 30)),
    "traffic sign": (20, (220, 220, 0)),
    "vegetation": (21, (107, 142, 35)),
    "terrain": (22, (152, 251, 152)),
    "sky": (23, (70, 130, 180)),
    "person": (24, (220, 20, 60)),
    "rider": (25, (255, 0, 0)),
    "car": (26, (0, 0, 142)),
    "truck": (27, (0, 0, 70)),
    "bus": (28, (0, 60, 100)),
    "train": (31, (0, 80, 100)),
    "motorcycle": (32, (0, 0, 230)),
    "bicycle": (33, (119, 11, 32)),
}
_LABEL_IDS = 34
_ENDING = re.compile(r"_(leftImg8bit|gt(Fine|Coarse)_label(Train)?Ids)$", re.IGNORECASE)


def read(path: Path) -> Dataset | None:
    folders = subfolders(path)
    image_folders = [folder for name, folder in folders.items() if name.startswith("leftimg8bit")]
    fine = [folder for name, folder in folders.items() if name.startswith("gtfine")]
    label_folders = fine or [folder for name, folder in folders.items() if name.startswith("gtcoarse")]
    if not image_folders or not label_folders:
        return None
    labels = [file for folder in label_folders for file in walk(folder, {".png"})]
    by_label_id = [file for file in labels if file.stem.lower().endswith("_labelids")]
    by_train_id = [file for file in labels if file.stem.lower().endswith("_labeltrainids")]
    # Label ids come first: they are the download's own, where train ids are made by a script that people change.
    if len(by_label_id) >= len(by_train_id):
        masks, ids, void = by_label_id, [number for number, _ in _CLASSES.values()], range(_LABEL_IDS)
    else:
        masks, ids, void = by_train_id, list(range(len(_CLASSES))), range(0)
    values = dict.fromkeys((*void, 255), IGNORE) | {number: index for index, number in enumerate(ids)}
    images = (file for folder in image_folders for file in walk(folder, IMAGE_SUFFIXES))
    pairing = pair(path, images, masks, lambda file: _ENDING.sub("", file.stem))
    pairs = [(image, mask, split_of(image, path)) for image, mask in pairing.pairs]
    classes = Classes(tuple(_CLASSES), tuple(range(len(_CLASSES))), colors=tuple(rgb for _, rgb in _CLASSES.values()))
    return mask_dataset(path, "Cityscapes", pairs, pairing.findings("mask"), (classes, MaskCode(values)))
