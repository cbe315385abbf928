"""Pascal VOC: boxes in one XML file per image, and masks in SegmentationClass/."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from netkiln import limits
from netkiln.data.datasets.base import Classes, Dataset, Finding, Sample, Size, TrueBox, Truth, unreadable
from netkiln.data.datasets.boxes import WrittenBox, checked_pixel_boxes
from netkiln.data.datasets.mask_sets import infer_meaning, mask_dataset
from netkiln.data.datasets.names import VOC, find_classes
from netkiln.data.datasets.pairing import pair, without_image
from netkiln.data.datasets.splits import apply_lists, split_of
from netkiln.data.images import IMAGE_SUFFIXES
from netkiln.data.paths import subfolders, walk
from netkiln.errors import DataError
from netkiln.text import read_text


def read_boxes(path: Path) -> Dataset | None:
    if not path.is_dir():
        return None
    folders = subfolders(path)
    files = list(walk(folders.get("annotations", path), {".xml"}))
    if not files:
        return None
    pairing = pair(path, walk(folders.get("jpegimages", path), IMAGE_SUFFIXES), files)
    if not pairing.pairs:
        return None
    classes = find_classes(path) or _classes_in(files)
    indices = {name.casefold(): index for index, name in enumerate(classes.names)}
    samples = (Sample(image, split_of(image, path), partial(_read_truth, xml, indices)) for image, xml in pairing.pairs)
    dataset = Dataset(path, "Pascal VOC boxes", "detect", classes, tuple(samples), pairing.findings("XML file"))
    return apply_lists(dataset, _lists(path, "main"))


def read_masks(path: Path) -> Dataset | None:
    folders = subfolders(path)
    if "segmentationclass" not in folders or "jpegimages" not in folders:
        return None
    masks = walk(folders["segmentationclass"], IMAGE_SUFFIXES)
    pairing = pair(path, walk(folders["jpegimages"], IMAGE_SUFFIXES), masks)
    pairs = [(image, mask, split_of(image, path)) for image, mask in pairing.pairs]
    # Others borrow the layout for their own classes, so VOC's names need VOC's name on the folder.
    is_voc = re.search(r"voc_?20\d\d", path.resolve().name.lower())
    meaning = infer_meaning(path, pairs, Classes.listed(("background", *VOC)) if is_voc else None)
    # Most of VOC's images have no mask. One that a list names is reported with that list.
    dataset = mask_dataset(path, "Pascal VOC masks", pairs, without_image(pairing.lone_labels), meaning)
    return apply_lists(dataset, _lists(path, "segmentation"))


def _lists(root: Path, kind: str) -> Path:
    image_sets = subfolders(root).get("imagesets", root)
    return subfolders(image_sets).get(kind, image_sets)


def _classes_in(files: list[Path]) -> Classes:
    names: dict[str, str] = {}
    for file in files:
        try:
            found = [_text(item, "name") for item in _parse(file).findall("object")]
        except DataError:
            continue  # It becomes a finding when its sample is read.
        names = {name.casefold(): name for name in found if name} | names
    if set(names) == set(VOC):
        return Classes.listed(VOC)
    return Classes(tuple(names[key] for key in sorted(names)), None)


def _parse(file: Path) -> Element:
    """The XML tree, with each element's line as an attribute."""
    builder, parser = TreeBuilder(), expat.ParserCreate()
    opened: list[Element] = []

    def start(tag: str, attributes: object) -> None:
        opened.append(builder.start(tag, {"line": str(parser.CurrentLineNumber)}))
        limits.NESTING.check(len(opened), file, error=DataError)

    def refuse_entity(name: str, *definition: object) -> None:
        # Entities that stand for each other can make gigabytes of a few lines, and no labelling tool writes any.
        raise DataError(f"{file} declares the entity {name}, and netkiln reads none")

    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _: builder.end(opened.pop().tag)
    parser.EntityDeclHandler = refuse_entity
    parser.CharacterDataHandler = builder.data
    # The text is decoded already, and a blank line above the declaration would be an error.
    text = re.sub(r"<\?xml[^>\n]*\?>", "", read_text(file, DataError, within=limits.LABEL_FILE), count=1)
    try:
        parser.Parse(text, True)
    except expat.ExpatError as cause:
        raise DataError(f"{file} is not valid XML: {cause}") from cause
    return builder.close()


def _text(element: Element, child: str) -> str:
    return (element.findtext(child) or "").strip()


def _number(element: Element, child: str) -> float:
    return float(_text(element, child).replace(",", "."))


def _read_truth(file: Path, indices: Mapping[str, int], size: Size) -> Truth:
    try:
        root = _parse(file)
    except DataError as error:
        return Truth(findings=(unreadable(file, error),))
    if root.tag != "annotation":
        return Truth(findings=(Finding(file, "unreadable", f"starts with <{root.tag}>, not with <annotation>"),))
    try:
        stated = round(_number(root, "size/width")), round(_number(root, "size/height"))
    except (ValueError, OverflowError):
        stated = 0, 0
    return checked_pixel_boxes(file, [_box(file, item, indices) for item in root.findall("object")], stated, size)


def _box(file: Path, item: Element, indices: Mapping[str, int]) -> WrittenBox | Finding:
    name, line = _text(item, "name"), int(item.attrib["line"])
    if name.casefold() not in indices:
        return Finding(file, "class", f"'{name}' is not one of the {len(indices)} classes", line)
    try:
        left, top, right, bottom = (_number(item, f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax"))
    except ValueError:
        return Finding(file, "unreadable", f"the {name} box needs numbers for xmin, ymin, xmax and ymax", line)
    difficult = _text(item, "difficult").lower() in ("1", "true")
    return WrittenBox(TrueBox(indices[name.casefold()], (left, top, right, bottom), difficult), line, f"the {name} box")
