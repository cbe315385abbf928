"""Times each stage from an image file to a drawn answer."""

from collections.abc import Sequence
from pathlib import Path

from netkiln.data.images import read_photo
from netkiln.engines.base import Engine
from netkiln.errors import ModelError, UnsupportedError, UsageError, warn
from netkiln.profiling.timing import Clock
from netkiln.progress import Progress
from netkiln.tasks.conventions import image_size_of, preprocessing_of
from netkiln.tasks.decode import decode
from netkiln.tasks.draw import draw, palette
from netkiln.tasks.layouts import layout_of
from netkiln.tasks.preprocess import preprocess


def time_stages(engine: Engine, paths: Sequence[Path], progress: Progress) -> dict[str, float]:
    """Each stage's median over the images, in milliseconds. Outputs that cannot be decoded end it at the network."""
    model = engine.model
    preprocessing, size = preprocessing_of(model), image_size_of(model)
    timed, decodable = Clock(), True
    # The first image runs twice, because its first run also loads fonts and codecs.
    for done, path in enumerate([paths[0], *paths]):
        progress("timing stages", done, len(paths))
        stage = timed if done else Clock()
        with stage("read"):
            photo = read_photo(path)
        with stage("preprocess"):
            tensor, placement = preprocess(photo, preprocessing, size)
        with stage("network"):
            outputs = engine(tensor)
        if not decodable:
            continue
        try:
            with stage("decode"):
                prediction = decode(model, outputs, placement)
        except (ModelError, UnsupportedError, UsageError) as error:
            warn(f"decoding and drawing are not timed: {error}")
            decodable = False
            continue
        labels = layout_of(model).labels
        colors = palette(len(labels), model.card.colors)
        with stage("draw"):
            draw(photo.viewable(), prediction, labels, colors)
    return {name: ms for name, ms in timed.medians_ms().items() if decodable or name not in ("decode", "draw")}
