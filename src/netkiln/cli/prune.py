from pathlib import Path
from typing import Annotated

from typer import Option

from netkiln.cli.options import Data, Json, Precision, Target, parse_bytes
from netkiln.cli.train import RecipeOptions, RunOptions, TrainedOptions, as_a_run


def prune(
    source: TrainedOptions,
    settings: RecipeOptions,
    run: RunOptions,
    data: Data = None,
    images: Annotated[Path | None, Option(help="Photos without labels, in place of --data.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="RUN", help="The run's folder. Default: runs/pruned-N.")
    ] = None,
    speedup: Annotated[float | None, Option(metavar="X", help="Make the compiled C X times as fast.")] = None,
    flash: Annotated[str | None, Option(metavar="BYTES", help="The limit on weights plus code, such as 512K.")] = None,
    ram: Annotated[str | None, Option(metavar="BYTES", help="The limit on the C's working memory (its arena).")] = None,
    target: Target = "host",
    precision: Precision = None,
    json: Json = False,
) -> None:
    """Make a model faster or smaller by removing channels.

    Channels are removed until the model meets --speedup, --flash and --ram for --target and --precision. It is then
    fine-tuned. The result is RUN/best.onnx, in FP32.

    Example: netkiln prune run/best.onnx --data camvid --speedup 2 --minutes 15 -o pruned
    """
    from netkiln.api.prune import prune
    from netkiln.pruning.views import print_pruning, prune_page
    from netkiln.report.terminal import print_json
    from netkiln.training.processes import is_first_process
    from netkiln.training.run_names import default_folder
    from netkiln.training.views import training_display

    options, changes = source.arguments(), settings.changes()
    weights, seed, mixed_precision = options.pop("weights"), options.pop("seed"), changes.pop("precision", None)
    folder = output if output or run.dry_run else default_folder("pruned", resume=run.resume)
    with as_a_run(), training_display(show_plan=not run.dry_run, page=prune_page) as display:
        result = prune(
            source.model,
            data,
            folder,
            images=images,
            speedup=speedup,
            flash=parse_bytes("--flash", flash),
            ram=parse_bytes("--ram", ram),
            target=target,
            precision=precision,
            mixed_precision=mixed_precision,
            weights=weights,
            load_options=options,
            watch=display.watch,
            progress=display.progress,
            seed=seed,
            **vars(run),
            **changes,
        )
    if is_first_process():
        (print_json if json else print_pruning)(result)
