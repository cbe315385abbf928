"""Rescale, PadCrop and SliceExtraction, as one of the ways in which a Card fits a photo to the input."""

import math

import numpy as np

from netkiln.data.ini import NotComputedError, Section
from netkiln.errors import NetkilnError, UnsupportedError
from netkiln.formats.n2d2.cell import MOST_PIXELS
from netkiln.model import Preprocessing
from netkiln.model.graph import Array

MOVES = ("Rescale", "PadCrop", "SliceExtraction")

Size = tuple[int, int]


def beyond_card(section: Section, what: str) -> NetkilnError:
    return section.error(f"{what}, which netkiln cannot apply to photos", kind=UnsupportedError)


class Fit:
    """Follows a photo through the transformations. `source` is the size of every photo, where they have one."""

    def __init__(self, source: Size | None) -> None:
        self._is_moved = False
        # The image's size by now; None while it depends on the photo.
        self._size = source
        # How the photo was first scaled, and the box that it was last scaled to.
        self._resize: str | None = None
        self._box = source
        # The share of the photo's box that is left, along each axis.
        self._kept = (1.0, 1.0)
        self._pad_value = 0.0
        # Where a Card would differ from N2D2.
        self.differences: list[NetkilnError] = []
        # The size that a window was cut from at a random place.
        self.canvas: Size | None = None

    @property
    def size(self) -> Size | None:
        """The image's, if the transformations fix it."""
        return self._size if self._is_moved else None

    def apply(self, kind: str, section: Section, gain: Array | float = 1.0, offset: Array | float = 0.0) -> None:
        """By now each pixel has been multiplied by `gain`, and `offset` has been added."""
        self._is_moved = True
        width, height = (section.integer(key, least=1, most=MOST_PIXELS) for key in ("Width", "Height"))
        if kind == "Rescale":
            self._rescale(section, (width, height))
            return
        if kind == "SliceExtraction":
            self._check_place(section, (width, height))
        whole = self._size or self._box
        if whole is None:
            self._resize = "crop"
            problem = "cuts or pads unscaled pixels, which netkiln can do only to a database's images of one size"
            self.differences.append(section.error(problem, kind=NotComputedError))
        elif self._size is None and self._resize == "letterbox":
            self._pad(section, (width, height), gain, offset)
        elif width > whole[0] or height > whole[1]:
            raise beyond_card(section, "pads the whole image")
        else:
            self._kept = self._kept[0] * width / whole[0], self._kept[1] * height / whole[1]
        self._size = width, height

    def require_size(self, section: Section, size: Size) -> None:
        """`section` is [sp], and `size` its own. N2D2 stops too."""
        if self.size and self.size != size:
            raise beyond_card(section, f"gets images of {self.size[0]}x{self.size[1]}, and not of its own size")

    def fitted(self, values: Preprocessing, section: Section) -> Preprocessing:
        """`values` with the way to fit a photo. Raises where no Card gives N2D2's image."""
        if self.differences:
            raise self.differences[0]
        if min(self._kept) == 1 or (self._resize == "crop" and math.isclose(*self._kept)):
            fitted = values.replace(resize=self._resize or "stretch", crop_fraction=max(self._kept))
            return fitted.replace(pad_value=self._pad_value) if self._resize == "letterbox" else fitted
        if self._resize is None:
            # A window of an unscaled image of known size has the input's proportions.
            return values.replace(resize="crop", crop_fraction=max(self._kept))
        if self._resize == "stretch" and math.isclose(*self._kept):
            return values.replace(resize="stretch-crop", crop_fraction=max(self._kept))
        raise beyond_card(section, "gets the middle of a padded photo, or unequal shares of a photo's sides")

    def _rescale(self, section: Section, box: Size) -> None:
        in_proportion = self._size is not None and self._size[0] * box[1] == self._size[1] * box[0]
        if section.flag("KeepAspectRatio") and not in_proportion:
            self._resize, self._size = "letterbox" if section.flag("ResizeToFit", True) else "crop", None
        else:
            # Stretching undoes a scaling that nothing was cut from or added to.
            self._resize, self._size = (self._resize if self._size else None) or "stretch", box
        self._box = box

    def _pad(self, section: Section, size: Size, gain: Array | float, offset: Array | float) -> None:
        if size != self._box:
            raise beyond_card(section, "gives another size than the photo was fitted to")
        given = section.numbers("BorderValue") if "BorderValue" in section else [0.0]
        # A Card pads before it changes any pixel.
        pixels = (np.array(given).reshape(-1, 1) - offset) / gain
        self._pad_value = float(pixels.min())
        if (border := section.text("BorderType", "MinusOneReflectBorder")) != "ConstantBorder":
            self.differences.append(beyond_card(section, f"pads with a {border}"))
        elif np.ptp(pixels) > 1e-6:
            self.differences.append(beyond_card(section, "pads with a colour other than grey"))

    def _check_place(self, section: Section, size: Size) -> None:
        if section.flag("RandomOffsetX") or section.flag("RandomOffsetY"):
            self.canvas = self._size or self._box
            return
        offsets = section.integer("OffsetX", 0), section.integer("OffsetY", 0)
        if not self._size or any(abs(self._size[axis] - size[axis] - 2 * offsets[axis]) > 1 for axis in (0, 1)):
            raise beyond_card(section, "cuts a window that is off the middle")
