"""A Model as a `torch.nn.Module`, and its weights back into a Model."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import onnx_ir as ir
import torch

from netkiln.engines.torch.layer import as_tensor, stacked_shape
from netkiln.engines.torch.program import Mode, Program
from netkiln.engines.torch.weights import Weight, find_weights, separate_constants
from netkiln.errors import UsageError
from netkiln.jobs import Job
from netkiln.model import Model
from netkiln.model.graph import FROZEN, MISSING, THINNED, constant_of, layer_names, name_of, set_constant
from netkiln.passes.cut import cut
from netkiln.passes.editor import values_of
from netkiln.passes.seed import SEEDED
from netkiln.passes.size import set_size
from netkiln.text import counted


@dataclass(frozen=True)
class _Structure:
    """All that holds no learned number, which copies of a network therefore share."""

    model: Model
    outputs: tuple[str, ...]
    weights: list[Weight]
    programs: dict[Mode, Program] = field(default_factory=dict)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def program(self, mode: Mode) -> Program:
        if mode not in self.programs:
            model = self.model
            if (
                model.size
                and len(mode.shapes[0]) == 4
                and (size := (mode.shapes[0][3], mode.shapes[0][2])) != model.size
            ):
                # What follows the outputs, such as box decoding, may hold at one size alone.
                model = set_size(cut(model, outputs=self.outputs), size)
            own = tuple(model.input_shapes.values())
            samples = 1 if mode.shapes == own else math.prod(mode.shapes[0][:1]) // max(math.prod(own[0][:1]), 1)
            if mode.shapes != tuple(stacked_shape(shape, samples) for shape in own):
                raise UsageError(f"{model.name} takes batches of {own}, and got {mode.shapes}")
            # What is made in inference mode could not be used in training.
            with torch.inference_mode(False):
                self.programs[mode] = Program(model.graph, self.outputs, self.weights, mode, samples)
        return self.programs[mode]


class TorchNetwork(torch.nn.Module):  # type: ignore[misc]
    """Takes any batch, at any size that the graph allows, and gives a list of tensors.

    Batch norm and dropout are live in training mode. The first call with a new shape or mode prepares for it.
    `outputs` names tensors to give in place of the graph's own; layers that they do not need are not run.
    With `halves`, an FP16 Model is stored and computed in halves, as a GPU should; without, it is simulated.
    """

    def __init__(self, model: Model, outputs: Sequence[str] | None = None, *, halves: bool = False) -> None:
        super().__init__()
        self._halves = halves
        model = model.copy()
        separate_constants(model.graph)
        if unknown := set(outputs or ()) - {value.name for value in values_of(model.graph)}:
            raise UsageError(f"{model.name} has no tensor named {min(unknown)}")
        self._structure = _Structure(model, tuple(outputs or model.output_shapes), find_weights(model))
        self._keys = {weight.name: _key(weight.name) for weight in self.weights}
        for weight in self.weights:
            tensor = as_tensor(
                weight.learned(np.asarray(constant_of(model.graph.initializers[weight.name]))), halves=halves
            )
            if weight.role == "statistic":
                self.register_buffer(self._keys[weight.name], tensor)
            else:
                self.register_parameter(self._keys[weight.name], torch.nn.Parameter(tensor, weight.rate != 0))
        self._frozen = frozenset(name_of(node) for node in model.graph if FROZEN in node.metadata_props)
        self.freeze(name_of(node) for node in model.graph if node.metadata_props.get(FROZEN) == "true")
        # A layer that cannot run is refused now, and not at the first step.
        self._structure.program(
            Mode(tuple(model.input_shapes.values()), torch.device("cpu"), False, self._frozen, False)
        )

    @property
    def model(self) -> Model:
        """With the weights that the network started from."""
        return self._structure.model

    @property
    def weights(self) -> list[Weight]:
        return self._structure.weights

    def tensor(self, weight: Weight) -> torch.Tensor:
        """The weight's parameter, or for a statistic its buffer."""
        return getattr(self, self._keys[weight.name])

    def freeze(self, layers: Iterable[str]) -> None:
        """Keeps the weights and statistics of these layers as they are, and turns their dropout off."""
        names = set(layers)
        chosen = {name_of(node) for node in self.model.graph if names.intersection(layer_names(node))}
        self._frozen |= chosen
        for weight in self.weights:
            if weight.node.name in chosen:
                self.tensor(weight).requires_grad_(False)

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        program, live = self._start(inputs, traced=False)
        for _ in program.run(live, {}):
            pass
        return [live[name] for name in self._structure.outputs]

    def layers(
        self, *inputs: torch.Tensor, replace: Mapping[str, torch.Tensor] | None = None
    ) -> Iterator[tuple[ir.Node, str, torch.Tensor]]:
        """Yields (node, name, tensor) for each tensor in the order of computing. `replace` is as in `Engine.trace`."""
        program, live = self._start(inputs, traced=True)
        return program.run(live, replace or {})

    def to_model(self) -> Model:
        """A Model with the current weights, which no longer count as placeholders."""
        model = self.model.copy()
        for weight in self.weights:
            array = weight.stored(self.tensor(weight).detach().float().cpu().numpy())
            set_constant(model.graph.initializers[weight.name], np.array(array))
        for node in model.graph:
            node.metadata_props.pop(MISSING, None)
        for key in (SEEDED, THINNED):
            model.graph.metadata_props.pop(key, None)
        # No file gives these weights again, so nothing made from the starting model may replace them.
        return dataclasses.replace(model, origin=Job.of("training"))

    def _start(self, inputs: Sequence[torch.Tensor], *, traced: bool) -> tuple[Program, dict[str, torch.Tensor]]:
        names = [name_of(value) for value in self.model.graph.inputs]
        if len(inputs) != len(names):
            raise UsageError(f"{self.model.name} takes {counted(len(names), 'input')}, and got {len(inputs)}")
        device = inputs[0].device if inputs else torch.device("cpu")
        mode = Mode(tuple(tuple(x.shape) for x in inputs), device, self.training, self._frozen, traced, self._halves)
        live = {name: getattr(self, key) for name, key in self._keys.items()}
        return self._structure.program(mode), live | dict(zip(names, inputs, strict=True))


def _key(name: str) -> str:
    """A name in the state dict, where a dot would mean a submodule."""
    return "/" + name.replace("%", "%25").replace(".", "%2E")
