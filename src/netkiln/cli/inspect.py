from typer import Exit

from netkiln.cli.options import Json, ModelOptions, PageOptions


def inspect(source: ModelOptions, page: PageOptions, json: Json = False) -> None:
    """Show layers, shapes, cost, memory and the health of the weights.

    The weights may be missing. The exit code is 1 if the model cannot be compiled to C. Findings about the weights do
    not change it; `healthy` in the JSON says if any is an error.

    Example: netkiln inspect resnet18 --size 320x240
    """
    from netkiln.api.inspect import inspect as inspect_model
    from netkiln.inspection.views import inspect_page, print_inspection
    from netkiln.report.terminal import print_json

    result = inspect_model(source.load(need_weights=False))
    (print_json if json else print_inspection)(result)
    page.write(lambda: inspect_page(result))
    raise Exit(1 if result.unsupported else 0)
