"""A solver and its train prototxt as what `train` needs: a Model, a Recipe, the data and the snapshot files."""

import dataclasses
from functools import partial
from pathlib import Path, PureWindowsPath

from netkiln.data.datasets import Dataset
from netkiln.data.paths import locate
from netkiln.errors import DataError, ModelError, UsageError
from netkiln.formats.caffe.caffemodel import CAFFEMODEL, PROTOTXT, weights_beside
from netkiln.formats.caffe.layer import Layer
from netkiln.formats.caffe.network import Spec
from netkiln.formats.caffe.reader import NetworkFile, network_file, read_network
from netkiln.formats.caffe.training.data import given_data, listed_data
from netkiln.formats.caffe.training.phase import Phase, phase_of
from netkiln.formats.caffe.training.solver import Solver, read_solver, recipe_of
from netkiln.formats.caffe.training.start import start_layers
from netkiln.formats.caffe.writer import write, write_snapshot
from netkiln.formats.training import TrainingRequest, TrainingSetup
from netkiln.keywords import Keyword
from netkiln.model import Model
from netkiln.model.snapshots import Snapshot
from netkiln.text import some


def read_training(request: TrainingRequest) -> TrainingSetup:
    """The model is a solver, or a network with a solver as the settings, or a network alone."""
    solver = read_solver(request.settings or request.model)
    if request.settings and solver is None:
        raise UsageError(f"{request.settings} is neither one of netkiln's recipes nor a Caffe solver")
    file = network_file(request.model)
    phase = phase_of(file, "TRAIN")
    data = given_data(request.data, phase) if request.data else listed_data(phase, _test_phase(file, solver))

    options = request.options
    if options.size is None and phase.takes_size_from_images:
        options = dataclasses.replace(options, size=_first_size(data))
    # A solver's folder is full of its old snapshots, and Caffe starts from none of them unless it is told to.
    source = options.weights or (_named_weights(solver) if solver else weights_beside(file.path))
    misfits: list[str] = []
    model, layers = read_network(file, options, source, misfits)
    notices = [*_loading_notices(layers, source, misfits), *phase.notices(layers), *(solver.notices if solver else ())]
    if solver:
        start_layers(layers.values(), phase, options.seed)
    elif phase.loss is not None:
        notices.append(f"{file.path} is trained by netkiln's own recipe. For Caffe's, give its solver as MODEL.")
    prefix = PureWindowsPath(solver.message.snapshot_prefix).name if solver else ""
    recipe = recipe_of(solver, phase, _zoom(model, phase)) if solver else None
    return TrainingSetup(model, recipe, data, partial(_write_files, prefix or file.path.stem), tuple(notices), source)


def _write_files(prefix: str, snapshot: Snapshot) -> None:
    if snapshot.kind in ("periodic", "final", "stopped"):
        write_snapshot(snapshot.model, snapshot.folder / f"{prefix}_iter_{snapshot.step}{CAFFEMODEL}", force=True)
    elif snapshot.kind == "best":
        write(snapshot.model, snapshot.folder / f"inference{PROTOTXT}", force=True)


def _test_phase(file: NetworkFile, solver: Solver | None) -> Phase:
    named = locate(solver.message.test_net[0], solver.path) if solver and solver.message.test_net else None
    return phase_of(network_file(named) if named else file, "TEST")


def _named_weights(solver: Solver) -> Path | None:
    if not solver.message.weights:
        return None
    written = ",".join(solver.message.weights)
    if "," in written or (found := locate(written, solver.path)) is None:
        raise ModelError(
            f"{solver.path} starts from {written}, which is not one file here", f"Give it with {Keyword('weights')}."
        )
    return found


def _first_size(data: Dataset) -> tuple[int, int]:
    for sample in data.samples:
        if (image := sample.read()[0]) is not None:
            return image.shape[1], image.shape[0]
    raise DataError(f"{data.path} has no image that can be read, such as {data.samples[0].path}")


def _zoom(model: Model, phase: Phase) -> float:
    """How much wider the Model's input is than the file's own crop."""
    return model.size[0] / phase.crop[0] if model.size and phase.crop else 1.0


def _loading_notices(layers: dict[Spec, Layer], source: Path | None, misfits: list[str]) -> list[str]:
    if source is None:
        return []
    weighted = [layer for layer in layers.values() if layer.stored]
    absent = [layer.spec.name for layer in weighted if layer.marks and layer.spec.name not in misfits]
    skipped = {"Their shapes differ": misfits, "It lacks them": absent}
    return [
        f"Loaded {sum(not layer.marks for layer in weighted):,} layers from {source}.",
        *(f"Not loaded from {source}: {some(names)}. {why}." for why, names in skipped.items() if names),
    ]
