"""What the segmentation layouts share: working out what a set's masks mean, and reading one against its image."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from netkiln.data.datasets.base import Classes, Dataset, Finding, Sample, Size, Truth, unreadable
from netkiln.data.datasets.names import CAMVID, COLOR_FILES, find_classes, find_file, read_colored_classes, voc_color
from netkiln.data.masks import IGNORE, Color, MaskCode, Shade, StoredMask, read_mask, read_stored
from netkiln.errors import DataError
from netkiln.text import counted, some

Pair = tuple[Path, Path, str]  # image, mask, split

_VOID_NAMES = {"unlabelled", "unlabeled", "void", "ignore", "ignored", "__ignore__"}
_VOID_VALUE = 255
_VOID_COLOR = (224, 224, 192)  # Pascal VOC's outlines
_BLACK = (0, 0, 0)
# Masks to look at where a file names the classes. Without one, all are read to count the classes.
_PROBES = 24


@dataclass
class _Survey:
    """What a number of masks hold."""

    values: set[int] = field(default_factory=set)
    colors: set[Color] = field(default_factory=set)
    masks: int = 0
    colored: list[Path] = field(default_factory=list)  # masks with RGB colours, which have no values
    black_and_white: int = 0  # masks of 0 and 255 alone
    soft: int = 0  # masks of 0 and 255, with the greys between that JPEG or resizing leaves
    zero_and_one: int = 0
    with_void: int = 0  # masks with both 1 and 255, where 255 cannot be the class 1


def mask_dataset(
    path: Path,
    layout: str,
    pairs: Sequence[Pair],
    findings: Iterable[Finding],
    meaning: tuple[Classes, MaskCode],
) -> Dataset:
    classes, code = meaning
    samples = (Sample(image, split, _MaskFile(str(mask), code)) for image, mask, split in pairs)
    return Dataset(path, layout, "segment", classes, tuple(samples), tuple(findings))


def infer_meaning(root: Path, pairs: Sequence[Pair], default: Classes | None = None) -> tuple[Classes, MaskCode]:
    """The classes, and the values or colours that stand for them, from the files in `root` and the masks."""
    masks = [mask for _, mask, _ in pairs]
    color_file = find_file([root], COLOR_FILES)
    if color_file:
        classes: Classes | None = read_colored_classes(color_file)
    else:
        classes = find_classes(root, darknet=False, used=lambda: _survey(masks).values - {0, _VOID_VALUE}) or default
    survey = _survey(masks[:: max(1, len(masks) // _PROBES)] if classes else masks)
    if classes is None and "camvid" in str(root.absolute()).lower() and max(survey.values, default=0) == 11:
        classes = Classes.listed(tuple(CAMVID))
    # Two names are the background and the thing, unless their ids leave 0 out.
    has_two = classes is None or len(classes) + (0 not in (classes.ids or (0,))) <= 2
    if has_two and not color_file and (code := _two_class_code(survey)):
        names = ("background", *(classes.names if classes else ("foreground",)))[-2:]
        return Classes(names, (0, 1), classes.source if classes else None, named=classes is not None), code
    if classes and len(classes) == 1:
        colors = (_BLACK, *classes.colors) if classes.colors else ()
        classes = Classes(("background", *classes.names), (0, 1), classes.source, colors=colors)
    if 2 * len(survey.colored) > survey.masks and not color_file:
        classes = _with_usual_colors(classes, survey)
    classes = classes or Classes.numbered(_class_count(survey.values))
    if len(classes) == 1 and survey.values - {0, _VOID_VALUE}:
        raise DataError(
            f"the masks of {root} hold the greys {sorted(survey.values)[:8]}, and nothing says which class each is",
            "Put class_dict.csv in the data set's folder, with a line for each class, as in: weed,128,128,128",
        )
    classes, code = _without_void(classes)
    known = survey.colors & set(code.colors)
    fits_better = len(known) > len(survey.values & set(code.values)) or known == survey.colors != {_BLACK}
    return classes, dataclasses.replace(code, by_color=bool(classes.colors) and fits_better)


def _readable(masks: Iterable[Path]) -> Iterator[tuple[Path, StoredMask]]:
    for mask in masks:
        try:
            yield mask, read_stored(mask)
        except DataError:
            continue  # It becomes a finding when its sample is read.


def _survey(masks: Iterable[Path]) -> _Survey:
    survey = _Survey()
    for mask, stored in _readable(masks):
        survey.masks += 1
        survey.colors.update(shade.color for shade in stored.shades[:256])
        values = {shade.value for shade in stored.shades if shade.value is not None}
        if len(values) < len(stored.shades):
            survey.colored.append(mask)
            continue
        greys = set(stored.greys or values)
        # As in `classes_of`: a palette of greys holds class numbers, unless they were spread out to be seen.
        survey.values |= greys if max(greys - {_VOID_VALUE}, default=0) < 64 else values
        between = sum(shade.pixels for shade in stored.shades if 16 < shade.color[0] < 240)
        survey.zero_and_one += greys <= {0, 1}
        survey.with_void += greys - {0} == {1, _VOID_VALUE}
        survey.black_and_white += greys <= {0, 255} and 255 in greys
        survey.soft += len(greys) > 24 and max(greys) >= 240 and between < 0.1 * stored.keys.size and 1 in greys
    return survey


def _two_class_code(survey: _Survey) -> MaskCode | None:
    """Where every mask shows one thing on black, what that thing is stored as."""
    if survey.colored:
        others = survey.colors - {_BLACK}
        return MaskCode({0: 0}, {_BLACK: 0, others.pop(): 1}) if len(others) == 1 else None
    if survey.soft and 2 * (survey.soft + survey.black_and_white + survey.zero_and_one) > survey.masks:
        return MaskCode({value: int(value >= 128) for value in range(256)})
    # A few masks with other values do not change the verdict; they become findings.
    if (
        survey.black_and_white > survey.with_void
        and survey.black_and_white + survey.zero_and_one >= 0.75 * survey.masks
    ):
        return MaskCode({0: 0, 1: 1, 255: 1})
    return None


def _with_usual_colors(classes: Classes | None, survey: _Survey) -> Classes:
    if classes and all(name in CAMVID for name in classes.names) and survey.colors <= set(CAMVID.values()):
        return dataclasses.replace(classes, colors=tuple(CAMVID[name] for name in classes.names))
    ids = classes.ids if classes and classes.ids else range(21)
    colors = [voc_color(number) for number in ids]
    # Most, not all: a stray colour is a finding for its mask.
    if len(survey.colors & {*colors, _VOID_COLOR}) >= 0.8 * len(survey.colors):
        used = max((colors.index(color) for color in survey.colors if color in colors), default=0) + 1
        classes = classes or Classes.numbered(used)
        return dataclasses.replace(classes, colors=tuple(colors[: len(classes)]))
    raise DataError(
        f"{survey.colored[0]} is a mask in RGB colours, and nothing says which class each colour is",
        f"The masks hold {len(survey.colors):,} colours: {', '.join(map(str, sorted(survey.colors)[:6]))}.",
        "Put class_dict.csv in the data set's folder, with a line for each class, as in: road,128,64,128",
    )


def _class_count(values: set[int]) -> int:
    """Class numbers lie close together. A value far above the others is a fault, and must not make more classes."""
    ordered = sorted(values - {_VOID_VALUE})
    return max((value + 1 for rank, value in enumerate(ordered) if value <= 3 * rank + 8), default=1)


def _without_void(classes: Classes) -> tuple[Classes, MaskCode]:
    ids = classes.ids or tuple(range(len(classes)))
    kept = [position for position, name in enumerate(classes.names) if name.lower() not in _VOID_NAMES]
    places = {position: index for index, position in enumerate(kept)}
    indices = [places.get(position, IGNORE) for position in range(len(classes))]
    code = MaskCode(
        {_VOID_VALUE: IGNORE, **dict(zip(ids, indices, strict=True))},
        {_VOID_COLOR: IGNORE, **dict(zip(classes.colors, indices, strict=False))},
    )
    names, kept_ids = tuple(classes.names[at] for at in kept), tuple(ids[at] for at in kept)
    colors = tuple(classes.colors[at] for at in kept) if classes.colors else ()
    return dataclasses.replace(classes, names=names, ids=kept_ids, colors=colors), code


@dataclass(frozen=True, slots=True)
class _MaskFile:
    """Kept for every sample, in a quarter of the memory that a partial function over a Path takes."""

    path: str
    code: MaskCode

    def __call__(self, size: Size) -> Truth:
        return _read_truth(Path(self.path), self.code, size)


def _read_truth(file: Path, code: MaskCode, size: Size) -> Truth:
    try:
        mask, unknown = read_mask(file, code)
    except DataError as error:
        return Truth(findings=(unreadable(file, error),))
    findings = [Finding(file, "class", _stray_problem(file, unknown, code))] if unknown else []
    height, width = mask.shape
    if (width, height) != size:
        problem = f"is {width}x{height}, and its image is {size[0]}x{size[1]}"
        problem += ": one of them was turned, perhaps by EXIF" if (height, width) == size else ""
        return Truth(findings=(Finding(file, "size", problem), *findings))
    return Truth(mask=mask, findings=tuple(findings))


def _stray_problem(file: Path, unknown: list[Shade], code: MaskCode) -> str:
    by_color = code.by_color or any(shade.value is None for shade in unknown)
    shown = some([str(shade.color if by_color else shade.value) for shade in unknown])
    pixels = sum(shade.pixels for shade in unknown)
    extent = counted(pixels, "pixel")
    problem = f"holds {'colours' if by_color else 'values'} that are no class: {shown} ({extent})"
    if file.suffix.lower() in (".jpg", ".jpeg"):
        return f"{problem}; JPEG changes values, so save masks as PNG"
    return f"{problem}; it may have been resized with interpolation" if len(unknown) > 10 else problem
