"""How close two sets of keypoints are, and COCO's figures for a person's 17."""

from collections.abc import Sequence

import numpy as np

from netkiln.model.graph import Array

COCO_POINTS = (
    "nose",
    *(
        f"{side} {part}"
        for part in ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
        for side in ("left", "right")
    ),
)
COCO_LIMBS = (
    *((0, 1), (0, 2), (1, 3), (2, 4), (3, 5), (4, 6)),  # head
    *((5, 6), (5, 11), (6, 12), (11, 12)),  # trunk
    *((5, 7), (7, 9), (6, 8), (8, 10), (11, 13), (13, 15), (12, 14), (14, 16)),  # arms and legs
)
# How far COCO's annotators differ on each point, as a share of the object's size: cocodataset.org/#keypoints-eval
_COCO_SIGMAS = (0.026, *np.repeat([0.025, 0.035, 0.079, 0.072, 0.062, 0.107, 0.087, 0.089], 2).tolist())
# The share of its box that a person fills, which stands in where the object's own area is not known.
_FILLED = 0.53


def sigmas_for(count: int) -> tuple[float, ...]:
    """COCO's for 17 points. For any other count, 1 / count each, as Ultralytics takes them."""
    return _COCO_SIGMAS if count == len(_COCO_SIGMAS) else (1 / count,) * count


def rounded_rows(keypoints: Array) -> list[list[float]]:
    """For JSON."""
    return [[round(x, 2), round(y, 2), round(score, 4)] for x, y, score in keypoints.tolist()]


def object_area(xyxy: Sequence[float], stated: float | None = None) -> float:
    left, top, right, bottom = xyxy
    return stated or _FILLED * (right - left) * (bottom - top)


def oks(found: Array, true: Array, area: float, sigmas: Sequence[float] = ()) -> Array:
    """COCO's object keypoint similarity, from 0 to 1, of each set in `found` (... x K x 2 or 3) with `true` (K x 3).

    A true point counts where its third value is above 0. With no such point, the result is NaN.
    """
    spread = 8 * np.square(sigmas or sigmas_for(len(true))) * max(area, 1e-9)
    closeness = np.exp(-np.square(found[..., :2] - true[:, :2]).sum(axis=-1) / spread)
    counts = true[:, 2] > 0
    return np.asarray(closeness[..., counts].mean(axis=-1) if counts.any() else np.full(found.shape[:-2], np.nan))
