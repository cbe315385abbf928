"""A task's decoding in two halves: on the device its `condense`, and on the host the little that is left."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from netkiln.engines.cuda.gpu import Function
from netkiln.engines.torch import TorchNetwork
from netkiln.model import Model
from netkiln.model.graph import Array
from netkiln.ops.builder import GraphBuilder
from netkiln.tasks import decode, task_of
from netkiln.tasks.base import Limits
from netkiln.tasks.placement import Placement
from netkiln.tasks.results import Prediction
from netkiln.tasks.tail import TailBuilder

# The best scores that come back, as for NMS. Thresholds stay on the host, so one graph serves them all.
CANDIDATES = 2048


class Decoder:
    def __init__(self, model: Model) -> None:
        self._model, builder = model, GraphBuilder(model.name)
        raw = [builder.input(name, shape) for name, shape in model.output_shapes.items()]
        tail = TailBuilder(builder.graph, raw, model.name)
        parts, scores = task_of(model).condense(tail)
        self._is_ranked = scores is not None
        self._tail = tail.finish([*parts, scores] if scores else parts) if parts else None

    def on(self, device: torch.device) -> Function:
        """From the network's outputs to what `finish` takes."""
        if self._tail is None:
            return lambda *outputs: outputs
        tail = TorchNetwork(self._tail).eval().requires_grad_(False).to(device)

        def run(*outputs: Tensor) -> list[Tensor]:
            parts = tail(*(output.float() for output in outputs))
            if self._is_ranked:
                scores = parts.pop()
                best, places = scores.flatten().topk(min(CANDIDATES, scores.numel()))
                rows, columns = places // scores.shape[1], places % scores.shape[1]
                parts = [*(part.index_select(0, rows) for part in parts), best, columns]
            return [torch.stack([(output < torch.inf).all() for output in outputs]), *parts]

        return run

    def finish(self, arrays: Sequence[Array], placement: Placement, limits: Limits) -> Prediction | None:
        """None where only the whole outputs can tell: they hold NaN or +inf, or scores left behind could count."""
        if self._tail is None:
            return decode(self._model, arrays, placement, limits)
        sound, *parts = arrays
        cut = parts[-2][-1] if self._is_ranked and len(parts[-2]) == CANDIDATES else -math.inf
        return task_of(self._model).decode_condensed(parts, placement, limits, cut) if sound.all() else None
