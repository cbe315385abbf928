"""Pascal VOC: boxes in one XML file per image, and masks in SegmentationClass/."""

import codecs
import dataclasses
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
from netkiln.data.listing import IMAGE_SUFFIXES
from netkiln.data.paths import subfolders, walk
from netkiln.errors import DataError
from netkiln.files import read_bytes


def read_boxes(path: Path) -> Dataset | None:
    if not path.is_dir():
        return None
    pairings = {}
    for year in _years(path) or [path]:
        folders = subfolders(year)
        if files := list(walk(folders.get("annotations", year), {".xml"})):
            pairings[year] = pair(path, walk(folders.get("jpegimages", year), IMAGE_SUFFIXES), files)
    if not (paired := [xml for pairing in pairings.values() for _, xml in pairing.pairs]):
        return None
    lone = [xml for pairing in pairings.values() for xml in pairing.lone_labels]
    classes = find_classes(path, *pairings, used=None) or _classes_in(sorted({*paired, *lone}))
    read = partial(_read_truth, {name.casefold(): index for index, name in enumerate(classes.names)})
    parts = []
    for year, pairing in pairings.items():
        samples = tuple(Sample(image, split_of(image, path), partial(read, xml)) for image, xml in pairing.pairs)
        part = Dataset(path, "Pascal VOC boxes", "detect", classes, samples, pairing.findings("XML file"))
        parts.append(apply_lists(part, _lists(year, "main")))
    return _joined(parts)


def read_masks(path: Path) -> Dataset | None:
    pairings = {
        year: pair(path, walk(folders["jpegimages"], IMAGE_SUFFIXES), walk(masks, IMAGE_SUFFIXES))
        for year in _years(path)
        if (masks := (folders := subfolders(year)).get("segmentationclass"))
    }
    if not pairings:
        return None
    pairs = {year: [(*both, split_of(both[0], path)) for both in pairing.pairs] for year, pairing in pairings.items()}
    # Others borrow the layout for their own classes, so VOC's names need VOC's name on the folder.
    is_voc = all(re.search(r"voc_?20\d\d", year.resolve().name.lower()) for year in pairings)
    home = next(iter(pairings)) if len(pairings) == 1 else path
    default = Classes.listed(("background", *VOC)) if is_voc else None
    meaning = infer_meaning(home, [entry for part in pairs.values() for entry in part], default)
    parts = []
    for year, pairing in pairings.items():
        # Most of VOC's images have no mask. One that a list names is reported with that list.
        part = mask_dataset(path, "Pascal VOC masks", pairs[year], without_image(pairing.lone_labels), meaning)
        parts.append(apply_lists(part, _lists(year, "segmentation")))
    return _joined(parts)


def _years(path: Path, depth: int = 3) -> list[Path]:
    """The folder itself if it has JPEGImages, or else those inside that have, as VOCdevkit has one for each year."""
    folders = subfolders(path)
    if "jpegimages" in folders:
        return [path]
    inner = [(folder, depth - 1 if name.startswith("voc") else 0) for name, folder in folders.items() if depth]
    return [year for folder, left in inner for year in _years(folder, left)]


def _joined(parts: list[Dataset]) -> Dataset:
    samples = tuple(sample for part in parts for sample in part.samples)
    findings = tuple(finding for part in parts for finding in part.findings)
    return dataclasses.replace(parts[0], samples=samples, findings=findings)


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
    raw = read_bytes(file, DataError, within=limits.LABEL_FILE).removeprefix(codecs.BOM_UTF8)
    # Nothing may come before the declaration, so blank lines above it move below it.
    raw = re.sub(rb"\A(\s++)(<\?xml[^>]*+>)", rb"\2\1", raw)
    try:
        try:
            return _tree(raw, file)
        except ValueError:
            # expat leaves encodings of several bytes, such as GBK and Shift-JIS, to its caller.
            declared = re.search(rb"""encoding\s*=\s*["']([\w.-]+)""", raw)
            return _tree(raw.decode(declared[1].decode() if declared else "utf-8"), file)
    except (expat.ExpatError, ValueError, LookupError) as cause:
        advice = "" if raw.isascii() else ". If it is in another encoding than it declares, save as UTF-8"
        raise DataError(f"{file} is not valid XML: {cause}{advice}") from cause


def _tree(content: bytes | str, file: Path) -> Element:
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
    parser.Parse(content, True)
    return builder.close()


def _text(element: Element, child: str) -> str:
    return (element.findtext(child) or "").strip()


def _number(element: Element, child: str) -> float:
    return float(_text(element, child).replace(",", "."))


def _read_truth(indices: Mapping[str, int], file: Path, size: Size) -> Truth:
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
    boxes = [_box(file, item, indices) for item in root.findall("object")]
    return checked_pixel_boxes(file, boxes, stated, size, first=1)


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
