"""`netkiln convert`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from netkiln.cli.options import Force, Iou, Json, MaxBoxes, ModelOptions, Score, StatisticsImages
from netkiln.errors import UsageError


def convert(
    source: ModelOptions,
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A .onnx file. A Darknet model can also be .cfg, and a Caffe model .prototxt.",
        ),
    ],
    fold: Annotated[bool, Option("--fold", help="Fold batch norm and scales into the layers beside them.")] = False,
    decode: Annotated[bool, Option("--decode", help="Put decoding, and a detector's NMS, into the graph.")] = False,
    score: Score = None,
    iou: Iou = None,
    max_boxes: MaxBoxes = None,
    images: StatisticsImages = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Write a model as ONNX, or back as Darknet or Caffe files.

    Example: netkiln convert yolov4-tiny.cfg -o yolov4-tiny.onnx --fold
    """
    from netkiln import formats
    from netkiln.jobs import require_replaceable
    from netkiln.loading.sources import named_origin
    from netkiln.passes import simplify
    from netkiln.report.terminal import print_json, say, waiting
    from netkiln.tasks import warn_of_unused_limits
    from netkiln.tasks.tail import append_decoding

    if not decode and (score, iou, max_boxes) != (None, None, None):
        raise UsageError("--score, --iou and --max-boxes apply only with --decode")
    if formats.format_to_write(output).name != "onnx" and decode:
        raise UsageError(f"{output} cannot hold decoding", "With --decode, write a .onnx file.")
    require_replaceable(formats.files_of(output), named_origin(source.model, source.weights), force=force)

    model = source.load(images=images)
    with waiting("Converting"):
        if decode:
            warn_of_unused_limits(model, score, iou, max_boxes)
            # No pass may follow decoding, so folding comes first.
            model = append_decoding(simplify(model) if fold else model, score=score, iou=iou, max_boxes=max_boxes)
        files = formats.write(model, output, force, fold=fold and not decode)
    if json:
        print_json({"files": files})
        return
    for path in files:
        say(f"Wrote {path} ({path.stat().st_size:,} bytes)")
