"""Networks of inverted residual blocks, under timm's layer names.

MobileNetV3 (Howard and others, 2019), EfficientNet (Tan and Le, 2019) and MobileNetV4 (Qin and others, 2024).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from netkiln.model import Model
from netkiln.model.graph import shape_of
from netkiln.zoo.layers import IMAGENET_CARD, LayerBuilder

# Takes the builder, the input and the block's name.
_Block = Callable[[LayerBuilder, ir.Value, str], ir.Value]


def _activated(net: LayerBuilder, x: ir.Value, name: str, function: str | None) -> ir.Value:
    if function == "SiLU":
        return net.op("Mul", x, net.op("Sigmoid", x, name=f"{name}.sigmoid"), name=f"{name}.act")
    return net.op(function, x, name=f"{name}.act") if function else x


def _unit(
    net: LayerBuilder,
    x: ir.Value,
    conv: str,
    norm: str,
    function: str | None,
    channels: int | None,
    kernel: int = 1,
    stride: int = 1,
) -> ir.Value:
    """Convolution, batch norm and activation. Without `channels`, the convolution is depthwise."""
    own = shape_of(x)[1]
    x = net.conv(x, conv, channels or own, kernel, stride=stride, groups=1 if channels else own)
    return _activated(net, net.batch_norm(x, norm), norm, function)


def _with_shortcut(net: LayerBuilder, x: ir.Value, given: ir.Value, name: str, stride: int) -> ir.Value:
    return net.op("Add", x, given, name=f"{name}.add") if stride == 1 and shape_of(x) == shape_of(given) else x


@dataclass(frozen=True)
class _Plain:
    channels: int
    kernel: int = 1
    stride: int = 1
    function: str = "Relu"

    def __call__(self, net: LayerBuilder, x: ir.Value, name: str) -> ir.Value:
        return _unit(net, x, f"{name}.conv", f"{name}.bn1", self.function, self.channels, self.kernel, self.stride)


@dataclass(frozen=True)
class _Inverted:
    """Expands, unless `expanded` is 0; filters each channel; is gated, unless `squeezed` is 0; and projects."""

    expanded: int
    kernel: int
    stride: int
    squeezed: int
    channels: int
    function: str

    def __call__(self, net: LayerBuilder, given: ir.Value, name: str) -> ir.Value:
        norms, x = (f"{name}.bn{number}" for number in (1, 2, 3)), given
        if self.expanded:
            x = _unit(net, x, f"{name}.conv_pw", next(norms), self.function, self.expanded)
        x = _unit(net, x, f"{name}.conv_dw", next(norms), self.function, None, self.kernel, self.stride)
        x = self._gated(net, x, f"{name}.se") if self.squeezed else x
        x = _unit(net, x, f"{name}.conv_pw{'l' * bool(self.expanded)}", next(norms), None, self.channels)
        return _with_shortcut(net, x, given, name, self.stride)

    def _gated(self, net: LayerBuilder, x: ir.Value, name: str) -> ir.Value:
        """Squeeze-and-excite, whose functions are smooth beside SiLU, and else piecewise linear."""
        is_smooth, gate = self.function == "SiLU", net.op("GlobalAveragePool", x, name=f"{name}.pool")
        gate = net.conv(gate, f"{name}.conv_reduce", self.squeezed, 1, bias=True)
        gate = _activated(net, gate, name, "SiLU" if is_smooth else "Relu")
        gate = net.conv(gate, f"{name}.conv_expand", shape_of(x)[1], 1, bias=True)
        opened = partial(net.op, "Sigmoid") if is_smooth else partial(net.op, "HardSigmoid", alpha=1 / 6, beta=0.5)
        return net.op("Mul", x, opened(gate, name=f"{name}.gate"), name=f"{name}.mul")


@dataclass(frozen=True)
class _Universal:
    """MobileNetV4's block. A depthwise kernel of 0, before the expansion or after it, is left out."""

    before: int
    expanded: int
    after: int
    channels: int
    stride: int = 1

    def __call__(self, net: LayerBuilder, given: ir.Value, name: str) -> ir.Value:
        def unit(x: ir.Value, part: str, function: str | None, channels: int | None, *window: int) -> ir.Value:
            return _unit(net, x, f"{name}.{part}.conv", f"{name}.{part}.bn", function, channels, *window)

        x = unit(given, "dw_start", None, None, self.before) if self.before else given
        x = unit(x, "pw_exp", "Relu", self.expanded)
        x = unit(x, "dw_mid", "Relu", None, self.after, self.stride) if self.after else x
        return _with_shortcut(net, unit(x, "pw_proj", None, self.channels), given, name, self.stride)


def _stages(
    net: LayerBuilder, x: ir.Value, stem: int, function: str, stages: Sequence[Sequence[_Block]]
) -> list[ir.Value]:
    x, ends = _unit(net, x, "conv_stem", "bn1", function, stem, 3, 2), []
    for stage, blocks in enumerate(stages):
        for number, block in enumerate(blocks):
            x = block(net, x, f"blocks.{stage}.{number}")
        ends.append(x)
    return ends


def _last_stage(net: LayerBuilder, stem: int, function: str, stages: Sequence[Sequence[_Block]]) -> ir.Value:
    return _stages(net, net.input("input", (1, 3, 224, 224)), stem, function, stages)[-1]


def mobilenet_v4_features(net: LayerBuilder, x: ir.Value) -> list[ir.Value]:
    """At 1/4, 1/8, 1/16 and 1/32 of the input's size. The last stage only widens them for the classifier."""
    return _stages(net, x, 32, "Relu", _MOBILENET_V4_SMALL[:-1])


def mobilenet_v3_small(name: str, classes: int) -> Model:
    net, relu, hard = LayerBuilder(name), partial(_Inverted, function="Relu"), partial(_Inverted, function="HardSwish")
    stages: list[Sequence[_Block]] = [
        [relu(0, 3, 2, 8, 16)],
        [relu(72, 3, 2, 0, 24), relu(88, 3, 1, 0, 24)],
        [hard(96, 5, 2, 24, 40), *[hard(240, 5, 1, 64, 40)] * 2],
        [hard(120, 5, 1, 32, 48), hard(144, 5, 1, 40, 48)],
        [hard(288, 5, 2, 72, 96), *[hard(576, 5, 1, 144, 96)] * 2],
        [_Plain(576, function="HardSwish")],
    ]
    x = net.conv(net.pooled(_last_stage(net, 16, "HardSwish", stages)), "conv_head", 1024, 1, bias=True)
    x = _activated(net, x, "conv_head", "HardSwish")
    return net.finish([net.logits(x, "classifier", classes)], IMAGENET_CARD)


def efficientnet_b0(name: str, classes: int) -> Model:
    net, given = LayerBuilder(name), 16
    stages: list[Sequence[_Block]] = [[_Inverted(0, 3, 1, 8, given, "SiLU")]]
    for blocks, kernel, stride, channels in _EFFICIENTNET_B0:
        widths = [(given, stride), *[(channels, 1)] * (blocks - 1)]
        stages.append([_Inverted(6 * width, kernel, step, width // 4, channels, "SiLU") for width, step in widths])
        given = channels
    x = _unit(net, _last_stage(net, 32, "SiLU", stages), "conv_head", "bn2", "SiLU", 1280)
    return net.finish([net.logits(net.pooled(x), "classifier", classes)], IMAGENET_CARD)


def mobilenet_v4_small(name: str, classes: int) -> Model:
    net = LayerBuilder(name)
    x = _unit(
        net, net.pooled(_last_stage(net, 32, "Relu", _MOBILENET_V4_SMALL)), "conv_head", "norm_head", "Relu", 1280
    )
    return net.finish([net.logits(x, "classifier", classes)], IMAGENET_CARD)


# After the first stage: blocks, kernel, the first block's stride, channels.
_EFFICIENTNET_B0 = (2, 3, 2, 24), (2, 5, 2, 40), (3, 3, 2, 80), (3, 5, 1, 112), (4, 5, 2, 192), (1, 3, 1, 320)
_MOBILENET_V4_SMALL: Sequence[Sequence[_Block]] = (
    [_Plain(32, 3, 2), _Plain(32)],
    [_Plain(96, 3, 2), _Plain(64)],
    [_Universal(5, 192, 5, 96, stride=2), *[_Universal(0, 192, 3, 96)] * 4, _Universal(3, 384, 0, 96)],
    [
        _Universal(3, 576, 3, 128, stride=2),
        *(_Universal(5, 512, 5, 128), _Universal(0, 512, 5, 128), _Universal(0, 384, 5, 128)),
        *[_Universal(0, 512, 3, 128)] * 2,
    ],
    [_Plain(960)],
)
