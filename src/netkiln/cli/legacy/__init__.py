"""The command lines of older tools. Each is translated to a netkiln command, which is printed and run."""

from collections.abc import Callable
from importlib import import_module

import typer

# The command, the function of this package that takes its arguments, and its line in `netkiln --help`.
TOOLS: tuple[tuple[str, str, str], ...] = (
    ("caffe", "caffe.main", "Take Caffe's train, test and time command lines."),
    ("segnet", "segnet.main", "Take the command lines of SegNet's test and webcam scripts."),
    ("n2d2", "n2d2.main", "Take N2D2's command line: learn, test and export."),
    ("bonnet", "bonnet.main", "Take Bonnet's train, use, video and freeze command lines."),
    ("darknet", "darknet.main", "Take Darknet's detector and classifier command lines."),
    ("mvNCCheck", "ncsdk.check", "Take NCSDK's mvNCCheck command line: FP16 against FP32."),
    ("mvNCProfile", "ncsdk.profile", "Take NCSDK's mvNCProfile command line: time per layer."),
    ("mvNCCompile", "ncsdk.compile", "Take NCSDK's mvNCCompile command line: write FP16 ONNX."),
)


def add_tools(app: typer.Typer) -> None:
    """The tools parse their own arguments, and are imported only when they run."""
    unparsed = {"allow_extra_args": True, "ignore_unknown_options": True}
    for name, home, summary in TOOLS:
        app.command(name, help=summary, add_help_option=False, context_settings=unparsed)(_forwarder(home))


def _forwarder(home: str) -> Callable[[typer.Context], None]:
    def forward(context: typer.Context) -> None:
        module, _, function = home.rpartition(".")
        getattr(import_module(f"{__name__}.{module}"), function)(list(context.args))

    return forward
