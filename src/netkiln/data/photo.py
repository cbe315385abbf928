"""A photo at its own depth, with all of its channels."""

from dataclasses import dataclass, field

import cv2
import numpy as np

from netkiln.errors import UsageError
from netkiln.model.graph import Array

# A byte times this is the same shade in 16 bits.
BYTE_TO_16_BITS = 257
# Transparency shows as white, unless nothing that is drawn on it is darker than this share of white.
_PALE = 0.85


@dataclass(frozen=True, eq=False)
class Photo:
    # Height x width x 1, 3 (RGB) or 4, of any type of number.
    pixels: Array = field(repr=False)
    name: str = "the photo"
    # The value of white, where the file states one below its type's largest.
    white: float | None = None
    # False where a fourth channel is a band of its own, such as near infrared.
    fourth_is_alpha: bool = True

    @classmethod
    def of(cls, image: "Photo | Array", name: str = "the photo") -> "Photo":
        if isinstance(image, Photo):
            return image
        image = np.asarray(image)
        if not is_photo(image):
            raise UsageError(
                f"an array of {image.dtype} with shape {image.shape} is not a photo",
                "Give height x width x 1, 3 (RGB) or 4. For a preprocessed tensor, call the engine itself.",
            )
        return cls(np.atleast_3d(image), name)

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[1], self.pixels.shape[0]

    def evident_white(self) -> float | None:
        """The value of white. None where the values fit several ranges, as 12 or 14 bits stored in 16 do, or none."""
        if self.white or self.pixels.dtype == np.uint8:
            return self.white or 255
        colors = self.pixels[..., :3]
        low, high = colors.min(), colors.max()
        if not low >= 0:
            return None
        white, step = (1 if high <= 1 else 255, 1) if colors.dtype.kind == "f" else (65535, BYTE_TO_16_BITS)
        # A dark photo that was made from bytes has only their shades.
        is_evident = white == 1 or high > white / 4 or not (colors % np.uint16(step)).any()
        return white if high <= white and is_evident else None

    def rgb(self, white: float) -> Array:
        """Three channels, in the photo's own values. Transparency is laid over white, or over black for pale ink."""
        pixels = self.pixels
        if pixels.shape[2] == 1:
            return pixels.repeat(3, axis=2)
        colors = pixels[..., :3]
        # Alpha that is the same everywhere draws nothing, and is often mere padding.
        if pixels.shape[2] == 3 or not self.fourth_is_alpha or pixels[..., 3].min() == pixels[..., 3].max():
            return colors
        alpha = pixels[..., 3:].astype(np.float32)
        alpha /= 255 if pixels.dtype == np.uint8 else max(white, alpha.max())
        is_pale = colors[alpha[..., 0] >= alpha.max() / 2].min() > _PALE * white
        mixed = colors * alpha + (1 - alpha) * (0 if is_pale else white)
        return np.rint(mixed).astype(np.uint8) if pixels.dtype == np.uint8 else mixed

    def viewable(self) -> Array:
        """RGB uint8 to look at. Values with no evident white are stretched from their least to their most."""
        white = self.evident_white()
        if self.pixels.dtype == np.uint8:
            return np.ascontiguousarray(self.rgb(255))
        rgb = np.nan_to_num(self.rgb(white or self.pixels[..., :3].max()).astype(np.float32), posinf=0, neginf=0)
        low, high = (0, white) if white else (rgb.min(), rgb.max())
        return cv2.convertScaleAbs(rgb - low, alpha=255 / float(high - low or 1))


def is_photo(array: Array) -> bool:
    has_channels = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))
    return has_channels and array.dtype.kind in "uif" and array.size > 0
