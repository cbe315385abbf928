from typer import Exit

from netkiln.cli.options import Json, ModelOptions, PageOptions


def inspect(source: ModelOptions, page: PageOptions, json: Json = False) -> None:
    """Show a model's layers, cost, memory and weight problems.

    It also works without weights. It exits with 1 only if the model cannot be compiled to C. To test the weights in a
    script, read `healthy` in the JSON.

    Example: netkiln inspect resnet18 --size 320x240
    """
    from netkiln.api.inspect import inspect as inspect_model
    from netkiln.inspection.views import inspect_page, print_inspection
    from netkiln.report.terminal import print_json

    result = inspect_model(source.load(need_weights=False))
    (print_json if json else print_inspection)(result)
    page.write(lambda: inspect_page(result))
    raise Exit(1 if result.unsupported else 0)
