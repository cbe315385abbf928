"""The limits that decide a task's answers, as the user gave them."""

from netkiln.errors import warn
from netkiln.model import Model
from netkiln.tasks.conventions import task_of
from netkiln.tasks.layouts import BoxLayout, MaskLayout, layout_of


def warn_of_unused_limits(model: Model, score: float | None, iou: float | None, max_boxes: int | None) -> None:
    layout = layout_of(model) if task_of(model) else None
    if isinstance(layout, BoxLayout):
        return
    is_cut_by_score = isinstance(layout, MaskLayout) and layout.maps == 1 and not layout.indices
    given = {"--score": None if is_cut_by_score else score, "--iou": iou, "--max-boxes": max_boxes}
    if unused := [flag for flag, value in given.items() if value is not None]:
        warn(f"{model.name} gives no boxes, so its answers do not depend on {' or '.join(unused)}")
