"""For the tests of one task: its verdict on spoilt outputs and on INT8, and what its C demo prints."""

import os
import subprocess

import numpy as np

import netkiln
from netkiln.checking.agreement import AgreementTally, measure_agreement
from netkiln.engines.reference import ReferenceEngine
from netkiln.tasks.conventions import preprocessing_of
from netkiln.tasks.preprocess import preprocess
from netkiln.tasks.samples import Sample

from support.pixel_entry import SANITIZED, compile_c, write_entry
from support.toys import save


def saved_photos(folder, photos):
    for index, rgb in enumerate(photos):
        save(folder / f"{index:03}.png", rgb)
    return folder


def verdict_on(model, photos, spoil, precision="int8"):
    """The Agreement of the Model with itself, where `spoil` changes its one output."""
    tally, engine = AgreementTally(model, model, precision), ReferenceEngine(model)
    for index, rgb in enumerate(photos):
        tensor, _ = preprocess(rgb, preprocessing_of(model), model.size)
        (output,) = engine(tensor)
        tally.add(Sample(str(index), [tensor]), [np.float32(spoil(output.copy()))], [output])
    return tally.result()


def int8_verdict(model, photos, folder):
    """On the photos that calibration did not see."""
    quantized = netkiln.quantize(model, "int8", saved_photos(folder / "seen", photos[::2]), verify=False)
    assert any(node.op_type == "QuantizeLinear" for node in quantized.graph)
    others = [preprocess(rgb, preprocessing_of(model), model.size)[0] for rgb in photos[1::2]]
    samples = [Sample(str(index), [tensor]) for index, tensor in enumerate(others)]
    return measure_agreement(ReferenceEngine(quantized), ReferenceEngine(model), samples, "int8")


def demo_lines(folder, model, outputs, rgb):
    """From the demo round a network that gives `outputs`, under the sanitizers."""
    write_entry(folder, model, outputs)
    compile_c(folder, *SANITIZED, *sorted(folder.glob("*.c")), "-o", "demo", "-lm")
    save(folder / "photo.ppm", rgb)
    # The leak checker needs ptrace, which containers often forbid.
    environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}
    ran = subprocess.run(["./demo", "photo.ppm"], cwd=folder, env=environment, capture_output=True, check=True)
    return ran.stdout.decode().splitlines()
