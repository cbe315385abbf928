"""The part of a prototxt that inference needs, with every in-place blob traced to the layer that last wrote it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from netkiln.errors import ModelError, NetkilnError
from netkiln.formats.caffe.prototxt import Prototxt
from netkiln.formats.caffe.schema import Message, choice, new
from netkiln.model.graph import unique_name

_ErrorKind = type[NetkilnError]


@dataclass(frozen=True, eq=False)
class Spec:
    """One layer of the file."""

    message: Message
    # Its name, made unique: Caffe lets layers share one.
    name: str
    # Such as "layer conv1 (Convolution, net.prototxt line 12)".
    place: str
    bottoms: tuple["Top", ...]

    @property
    def type(self) -> str:
        return str(self.message.type)

    @property
    def tops(self) -> list["Top"]:
        return [Top(self, index) for index in range(len(self.message.top))]

    @property
    def is_deployed(self) -> bool:
        """Whether the caller feeds it, and no data layer."""
        spec = self
        while spec.bottoms:
            spec = spec.bottoms[0].layer
        return spec.type in ("Input", "MemoryData", "DummyData")

    def error(self, problem: str, *advice: str, kind: _ErrorKind = ModelError) -> NetkilnError:
        return kind(f"{self.place} {problem}", *advice)


class Top(NamedTuple):
    """One result of one layer."""

    layer: Spec
    position: int

    @property
    def blob(self) -> str:
        return str(self.layer.message.top[self.position])


@dataclass(frozen=True)
class CaffeNetwork:
    inputs: tuple[Top, ...]
    layers: tuple[Spec, ...]
    outputs: tuple[Top, ...]
    # What the outputs were asked for as, if they were.
    wanted: tuple[str, ...]

    @cached_property
    def _readers(self) -> dict[Top, list[Spec]]:
        readers: dict[Top, list[Spec]] = {}
        for layer in self.layers:
            for top in layer.bottoms:
                readers.setdefault(top, []).append(layer)
        return readers

    def sole_reader(self, layer: Spec) -> Spec | None:
        """The layer that reads this one's result, if nothing else does and it reads nothing else."""
        top = Top(layer, 0)
        readers = self._readers.get(top, [])
        alone = len(readers) == 1 and readers[0].bottoms == (top,) and top not in self.outputs
        return readers[0] if alone else None


def inference_network(prototxt: Prototxt, wanted: Sequence[str] = ()) -> CaffeNetwork:
    """The layers of the TEST phase that lead to the `wanted` layers or blobs, or else to the network's results."""
    specs = _connected(prototxt)
    _reshape_one_sample(specs)
    named = {top.blob: top for spec in specs for top in spec.tops}
    named |= {spec.name: Top(spec, 0) for spec in specs if spec.tops and spec.bottoms}
    outputs = [named[name] for name in wanted] if wanted and set(wanted) <= set(named) else _results(specs)
    if not outputs:
        raise ModelError(f"{prototxt.origin} has no layer that computes a result")
    needed = set(outputs)
    layers = []
    for spec in reversed(specs):
        if spec.bottoms and needed.intersection(spec.tops):
            needed.update(spec.bottoms)
            layers.append(spec)
    inputs = [top for spec in specs if not spec.bottoms for top in spec.tops if top in needed]
    return CaffeNetwork(tuple(inputs), tuple(reversed(layers)), tuple(outputs), tuple(wanted))


def _connected(prototxt: Prototxt) -> list[Spec]:
    specs = []
    latest: dict[str, Top] = {}
    names: set[str] = set()
    for message, line in _active_layers(prototxt):
        name = message.name or next(iter(message.top), message.type)
        where = f"{prototxt.origin} line {line}" if line else prototxt.origin
        place = f"layer {name} ({message.type or 'no type'}, {where})"
        for blob in message.bottom:
            if blob not in latest:
                raise ModelError(f"{place} reads {blob}, which no layer before it writes")
        for blob in message.top:
            if blob in latest and blob not in message.bottom:
                raise ModelError(f"{place} writes {blob}, as does {latest[blob].layer.place}", "Rename one of them.")
        spec = Spec(message, unique_name(name, names), place, tuple(latest[blob] for blob in message.bottom))
        # Inputs go by the names of their blobs.
        names.update([spec.name] if spec.bottoms else message.top)
        latest.update({top.blob: top for top in spec.tops})
        specs.append(spec)
    return specs


def _reshape_one_sample(specs: list[Spec]) -> None:
    """A Model has batch 1, so a Reshape that spells out the file's batch size gets 1 instead."""
    batches: set[int] = set()
    for spec in specs:
        if not spec.bottoms:
            batches.update(size for shape in spec.message.input_param.shape[:1] for size in shape.dim[:1])
            batches.update(value.batch_size for _, value in spec.message.ListFields() if hasattr(value, "batch_size"))
        settings = spec.message.reshape_param
        if not settings.axis and settings.shape.dim and settings.shape.dim[0] in batches - {0, -1}:
            settings.shape.dim[0] = 1


def _active_layers(prototxt: Prototxt) -> list[tuple[Message, int]]:
    net = prototxt.net
    numbered = list(zip(net.layer, prototxt.lines, strict=True))
    active = [(layer, line) for layer, line in numbered if is_active(layer, net.state, "TEST")]
    if net.input:
        return [(_input_layer(net), 0), *active]
    if all(layer.bottom for layer, _ in active):
        # A file that is only meant for training has no data in the TEST phase.
        return [(layer, line) for layer, line in numbered if not layer.bottom][:1] + active
    return active


def _input_layer(net: Message) -> Message:
    """The Input layer that the older `input` fields stand for."""
    legacy = [{"dim": net.input_dim[start : start + 4]} for start in range(0, len(net.input_dim), 4)]
    return new("Layer", type="Input", top=net.input, input_param={"shape": list(net.input_shape) or legacy})


def is_active(layer: Message, state: Message, phase: str) -> bool:
    def holds(rule: Message) -> bool:
        return (
            (not rule.HasField("phase") or choice(rule, "phase") == phase)
            and (not rule.HasField("min_level") or state.level >= rule.min_level)
            and (not rule.HasField("max_level") or state.level <= rule.max_level)
            and set(rule.stage) <= set(state.stage)
            and not set(rule.not_stage) & set(state.stage)
        )

    return any(map(holds, layer.include)) if layer.include else not any(map(holds, layer.exclude))


def _results(specs: list[Spec]) -> list[Top]:
    """What nothing reads once the layers that only score the network are gone."""
    scorers = list(filter(_is_scorer, specs))
    layers = [spec for spec in specs if spec.bottoms and not _is_scorer(spec)]
    spent = {top for spec in layers for top in spec.bottoms}
    # A loss is auxiliary if one of its kind on the same labels weighs more, as with GoogLeNet's side heads.
    heaviest = {(spec.type, spec.bottoms[1:]): _loss_weight(spec) for spec in sorted(scorers, key=_loss_weight)}
    for scorer in scorers:
        is_auxiliary = _loss_weight(scorer) < heaviest[scorer.type, scorer.bottoms[1:]]
        spent.update(scorer.bottoms if is_auxiliary else scorer.bottoms[1:])
    # A pooling's mask and a BN's statistics are by-products.
    tops = [top for spec in layers for top in (spec.tops[:1] if spec.type in ("Pooling", "BN") else spec.tops)]
    return [top for top in tops if top not in spent]


def _is_scorer(spec: Spec) -> bool:
    return spec.type.endswith(("Loss", "Accuracy")) or spec.type in ("HDF5Output", "DetectionEvaluate")


def _loss_weight(spec: Spec) -> float:
    return next(iter(spec.message.loss_weight), 1.0)
