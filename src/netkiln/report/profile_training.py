"""The time of each layer's forward and backward pass, in the terminal."""

from typing import TYPE_CHECKING

from netkiln.report.terminal import print_table, say

if TYPE_CHECKING:
    from netkiln.profiling.training import TrainingProfile


def print_training_profile(result: "TrainingProfile") -> None:
    rows = ([layer.name, layer.op, f"{layer.forward_ms:,.3f}", f"{layer.backward_ms:,.3f}"] for layer in result.layers)
    print_table(["Layer", "Operator", ">Forward ms", ">Backward ms"], rows)
    say()
    passes = f"{result.forward_ms:,.2f} ms forward and {result.backward_ms:,.2f} ms backward"
    say(f"{result.model}: {passes}, for a batch of {result.batch} on {result.threads} thread(s)", "bold")
