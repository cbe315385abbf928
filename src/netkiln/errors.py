"""The errors and warnings that reach users."""

import warnings
from typing import TYPE_CHECKING

from netkiln.urls import without_passwords

if TYPE_CHECKING:
    from netkiln.quantizing.results import QuantizeReport


class NetkilnError(Exception):
    """Bad input or usage. All of netkiln's errors derive from it.

    Attributes:
        message (str): One line that names the file, the place in it and the fault.
        details (tuple[str, ...]): Further lines, which say what to do.
    """

    def __init__(self, message: str, *details: str) -> None:
        self.message = without_passwords(message)
        self.details = tuple(map(without_passwords, details))
        super().__init__("\n  ".join((self.message, *self.details)))


class ModelError(NetkilnError):
    """A model file is damaged, inconsistent or not what it claims to be."""


class UnsupportedError(NetkilnError):
    """A valid model or request needs something that netkiln does not have."""


class DataError(NetkilnError):
    """An image, video, label file or data set cannot be used."""


class UsageError(NetkilnError):
    """Arguments are missing, malformed or contradict each other."""


class UnknownNameError(UsageError):
    """A model has no layer or tensor of the name that was asked for."""


class FreeSizeError(UsageError):
    """A model leaves its input's size free, and none was given."""


class OutputError(NetkilnError):
    """A result cannot be written where it was asked for."""


class ToolchainError(NetkilnError):
    """The C compiler is missing or failed."""


class NotRunError(NetkilnError):
    """Code for another CPU cannot be run on this machine."""


class QuantizationError(NetkilnError):
    """The answers of a quantized Model are too far from those of its float original.

    Attributes:
        model (Model): The quantized Model, should you want it all the same.
        report (QuantizeReport): The figures that it was judged by, in `agreement` and `accuracy`.
    """

    def __init__(self, report: "QuantizeReport") -> None:
        super().__init__(
            f"{report.model.name} fails in {report.precision.upper()}: {report.finding}",
            "`netkiln.check` shows the loss by layer. `keep_float`, or for INT8 `max_drop`, leaves layers in float.",
            "To use it as it is, take this error's `model`, or pass verify=False.",
        )
        self.report, self.model = report, report.model


class TrainingError(NetkilnError):
    """A training run cannot go on."""


class NetkilnWarning(UserWarning):
    """Work goes on, but there is something that you should know. It comes through Python's `warnings`."""


class SeededWeightsWarning(NetkilnWarning):
    """A network has no trained weights, and gets seeded ones."""


def install_hint(extra: str) -> str:
    return f'Install the [{extra}] extra: run pip install ".[{extra}]" in netkiln\'s folder.'


def warn(message: str, kind: type[NetkilnWarning] = NetkilnWarning) -> None:
    warnings.warn(without_passwords(message), kind, stacklevel=2)
