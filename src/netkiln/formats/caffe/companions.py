"""The weights that lie beside a prototxt."""

from pathlib import Path

from netkiln.data.paths import children
from netkiln.errors import warn
from netkiln.keywords import Keyword

PROTOTXT, CAFFEMODEL = ".prototxt", ".caffemodel"


def weights_beside(prototxt: Path) -> Path | None:
    """The caffemodel of the same name, or else the only one that is not named after another prototxt."""
    files = [entry for entry in children(prototxt.parent) if entry.is_file()]
    found = [path for path in files if path.suffix.lower() == CAFFEMODEL]
    taken = {path.stem for path in files if path.suffix.lower() == PROTOTXT}
    found = [path for path in found if path.stem == prototxt.stem] or [path for path in found if path.stem not in taken]
    if len(found) > 1:
        names = ", ".join(path.name for path in found[:3])
        warn(
            f"{prototxt} has {len(found)} caffemodels beside it, such as {names}; choose one with {Keyword('weights')}"
        )
    return found[0] if len(found) == 1 else None
