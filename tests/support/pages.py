"""Runs the commands that the docs show."""

import contextlib
import re
import shlex
import subprocess
import sys

DETECTOR_STEPS = 60


def commands(block):
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines() if line.strip()]


def shortened(text):
    """Training is cut short, and starts from a stand-in in place of the zoo's segmenter."""
    text = text.replace("resnet18-seg", "unet.onnx")
    # A target that does not run here is not timed.
    text = re.sub(r"prune run\b(?!.*--target)", "prune run --target cortex-m4", text).replace(
        "prune run", "prune wide.onnx"
    )
    # Steps, unlike minutes, give the same weights on a slow machine. A detector must find its cells to pass in INT8.
    steps = DETECTOR_STEPS if "train --data cells/" in text else 2
    text = re.sub(r"--(minutes|steps) \d+", f"--steps {steps}", text)
    return re.sub(r"minutes=\d+", "steps=2", text)


def run_command(words, cli, monkeypatch):
    """What it printed."""
    if words[0] != "netkiln":
        line = shlex.join(words).replace("'&&'", "&&")
        done = subprocess.run(line, shell=True, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr
    with contextlib.ExitStack() as stack:
        if "<" in words:
            monkeypatch.setattr(sys, "stdin", stack.enter_context(open(words[-1])))  # noqa: PTH123
            words = words[:-2]
        outcome = cli(*words[1:])
    assert outcome.code == 0, f"{shlex.join(words)}\n{outcome.out}{outcome.err}"
    return outcome.out + outcome.err
