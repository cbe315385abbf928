"""The files that Bonnet's scripts leave: colour masks, probabilities, features and the names of nodes."""

import json
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from typer import Exit

from netkiln.api.compile import compile
from netkiln.api.evaluate import evaluate
from netkiln.api.load import load
from netkiln.api.run import run
from netkiln.cli.legacy.bonnet import Trained
from netkiln.data.datasets.bonnet import read_pair
from netkiln.errors import OutputError, UsageError
from netkiln.evaluation.views import print_evaluation
from netkiln.files import FileNames, StrPath
from netkiln.jobs import Job, replacing
from netkiln.model import Model
from netkiln.model.graph import Array, name_of
from netkiln.report.terminal import say, waiting
from netkiln.running.encoding import encode_picture
from netkiln.running.pipeline import Result, following
from netkiln.running.views import print_results, stopping_like_ctrl_c
from netkiln.tasks import require_task, task_of
from netkiln.tasks.conventions import image_size_of
from netkiln.tasks.draw import palette
from netkiln.tasks.samples import prepare_image

_MAT_HEADER = b"MATLAB 5.0 MAT-file, written by netkiln".ljust(116) + bytes(8) + struct.pack("<H2s", 0x100, b"IM")
# The MAT format's codes for kinds of data, and for an array of float32.
_INT8, _INT32, _UINT32, _SINGLE, _MATRIX, _SINGLE_ARRAY = 1, 5, 6, 7, 14, 7


def write_masks(trained: Trained, inputs: Sequence[StrPath], folder: Path, *, force: bool) -> None:
    """`netkiln run`, and beside its results a colour mask at the network's size, under Bonnet's names."""
    trained.command("run", *inputs, output=folder, force=force).announce()
    model = _segmenter(trained)
    with waiting("Compiling"):
        results = run(model, inputs, folder, force=force)
    with stopping_like_ctrl_c(), following(results):
        failed = print_results(_with_masks(results, model, folder, force), folder, as_json=False)
    if failed:
        raise Exit(2)


def write_tensors(trained: Trained, images: Sequence[Path], folder: Path, *, code: bool, force: bool) -> None:
    """For each image the encoder's output as NAME.txt, or else the probabilities as NAME.mat; channels come last."""
    model = _segmenter(trained)
    with waiting("Compiling"):
        engine = compile(load(model, outputs=[_code_of(model)]) if code else model)
    free = FileNames()
    for image in images:
        tensor = np.moveaxis(engine(prepare_image(image, model)[0])[0][0], 0, -1)
        target = folder / free.take(image.stem, ".txt" if code else ".mat")
        with replacing(target, Job.of(model.job, image), force=force) as partial:
            if code:
                np.savetxt(partial, tensor.reshape(1, -1), fmt="%.8f")
            else:
                weights = np.exp(tensor - tensor.max(axis=-1, keepdims=True))
                partial.write_bytes(_mat_file("p", weights / weights.sum(axis=-1, keepdims=True)))
        say(f"Wrote {target}")


def score(trained: Trained, image: Path, label: Path, data: Path) -> None:
    print_evaluation(evaluate(_segmenter(trained), read_pair(data, image, label)))


def write_nodes(path: Path, target: Path, *, force: bool) -> None:
    model = _segmenter(Trained(path))
    names = {
        "input_norm_and_resized_node": next(iter(model.input_shapes)),
        "code_node": _code_of(model),
        "logits_node": next(iter(model.output_shapes)),
    }
    with replacing(target, Job.of(path), force=force) as partial:
        lines = [f"{key}: {json.dumps(name)}\n" for key, name in names.items()]
        partial.write_text("".join(lines), encoding="utf-8")


def _segmenter(trained: Trained) -> Model:
    require_task(model := load(trained.path, trained.weights), "segment", trained.path)
    return model


def _code_of(model: Model) -> str:
    """What the decoder's first layer reads."""
    if (first := next((node for node in model.graph if node.op_type == "ConvTranspose"), None)) is None:
        raise UsageError(f"{model.name} is not one of Bonnet's networks, so it has no code")
    return name_of(first.inputs[0])


def _with_masks(results: Iterable[Result], model: Model, folder: Path, force: bool) -> Iterator[Result]:
    size, free = image_size_of(model), FileNames()
    colors = np.array(palette(len(task_of(model).labels), model.card.colors), np.uint8)
    for result in results:
        if result.rgb is not None and result.prediction:
            mask = cv2.resize(colors[result.prediction.mask], size, interpolation=cv2.INTER_NEAREST_EXACT)
            source = Path(result.image)
            if result.frame is None:
                suffix = source.suffix if source.suffix.lower() in (".jpg", ".jpeg", ".png") else ".png"
                target = folder / free.take(source.stem, suffix)
                if target.exists() and source.exists() and target.samefile(source):
                    raise OutputError(f"{source} would be replaced by its own mask", "Choose another -l.")
                pictures = {target: mask}
            else:
                photo = cv2.resize(result.rgb, size)
                together = np.hstack([photo, cv2.addWeighted(photo, 1, mask, 0.5, 0), mask])
                pictures = {folder / f"mask_{result.frame}.jpg": mask, folder / f"full_{result.frame}.jpg": together}
            # A camera has a name, and no file.
            job = Job.of(model.job, source if source.exists() else result.image)
            for target, pixels in pictures.items():
                with replacing(target, job, force=force) as partial:
                    encode_picture(partial, pixels)
        yield result


def _mat_file(name: str, array: Array) -> bytes:
    """One float32 variable in MATLAB's level 5 format, which is too little to depend on SciPy for."""

    def element(kind: int, content: bytes) -> bytes:
        return struct.pack("<2I", kind, len(content)) + content + bytes(-len(content) % 8)

    parts = (
        element(_UINT32, struct.pack("<2I", _SINGLE_ARRAY, 0)),
        element(_INT32, np.array(array.shape, "<i4").tobytes()),
        element(_INT8, name.encode()),
        element(_SINGLE, array.astype("<f4").tobytes(order="F")),
    )
    return _MAT_HEADER + element(_MATRIX, b"".join(parts))
