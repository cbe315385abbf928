"""Bonnet's three architectures (Milioto and Stachniss, 2019), and the blocks that they are made of."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from netkiln.formats.bonnet.settings import ImageSettings, NetSettings
from netkiln.model import Card, Model, Preprocessing
from netkiln.model.graph import DROPOUT, FROZEN, MISSING, Array, shape_of
from netkiln.ops.builder import GraphBuilder, Operand

_SLOPE = 0.2
_EPSILON = 1e-3
_DOWN_MOMENTUM = 0.95
_HEAD_BIAS = 0.1


class WidthError(Exception):
    """The widths in net.yaml do not fit the architecture. Callers add the file."""


def channels_of(x: ir.Value) -> int:
    return shape_of(x)[1]


class Blocks:
    """Layers are named stage/block/layer. Their constants are marked as missing, and hold Bonnet's initial values."""

    def __init__(self, builder: GraphBuilder, settings: NetSettings, seed: int) -> None:
        self.builder, self.settings = builder, settings
        self._random = np.random.default_rng(seed)
        self._stage, self._trains = "", True

    def stage(self, name: str, flag: int) -> None:
        """Starts the stage that has this place in `train_lyr`."""
        self._stage, self._trains = name, self.settings.train_lyr[flag]

    def down(self, x: ir.Value, channels: int, kernel: int) -> ir.Value:
        if channels <= channels_of(x):
            raise WidthError(f"{self._stage} needs more channels than its input's {channels_of(x)}, and has {channels}")
        # Rounding up here and down in the pooling makes an odd size fail, as it does in Bonnet.
        window = {"strides": [2, 2], "auto_pad": "SAME_UPPER"}
        y = self._conv(x, "conv", channels - channels_of(x), (kernel, kernel), **window)
        y = self._leaky(self._batch_norm(y, "bn", _DOWN_MOMENTUM), "relu")
        pooled = self._op("MaxPool", "pool", x, kernel_shape=[2, 2], strides=[2, 2])
        return self._op("Concat", "concat", y, pooled, axis=1)

    def up(self, x: ir.Value, channels: int) -> ir.Value:
        arrays = {"weight": self._kernel(channels_of(x), channels, 2, 2), "bias": np.zeros(channels)}
        y = self._weighted("ConvTranspose", "deconv", x, arrays, kernel_shape=[2, 2], strides=[2, 2])
        return self._op("Relu", "relu", y)

    def add(self, x: ir.Value, skip: ir.Value, name: str) -> ir.Value:
        if channels_of(x) != channels_of(skip):
            raise WidthError(f"{self._stage} has {channels_of(x)} channels, and its skip has {channels_of(skip)}")
        return self._op("Add", name, x, skip)

    def residual(self, x: ir.Value, count: int, kernel: int) -> ir.Value:
        for name in (f"res{number}" for number in range(1, count + 1)):
            y = self._leaky(self._factorised(x, f"{name}/conv1", channels_of(x), kernel), f"{name}/relu1")
            y = self._batch_norm(self._factorised(y, f"{name}/conv2", channels_of(x), kernel), f"{name}/bn")
            x = self._leaky(self.add(x, self._dropout(y, name), f"{name}/add"), f"{name}/relu2")
        return x

    def dense(self, x: ir.Value, count: int, name: str = "dense") -> ir.Value:
        stack = x
        for block in (f"{name}/inception{number}" for number in range(1, count + 1)):
            stack = self._op("Concat", f"{block}/stack", stack, self._inception(stack, block), axis=1)
        return self.add(x, self._conv(stack, f"{name}/squeeze", channels_of(x)), f"{name}/add")

    def inverted(self, x: ir.Value, count: int, multiplier: int) -> ir.Value:
        channels = channels_of(x)
        for name in (f"inv{number}" for number in range(1, count + 1)):
            y = self._batch_norm(x, f"{name}/bn")
            y = self._conv(y, f"{name}/depthwise", channels * multiplier, (3, 3), group=channels)
            y = self._dropout(self._conv(y, f"{name}/pointwise", channels), name)
            x = self._leaky(self.add(x, y, f"{name}/add"), f"{name}/relu")
        return x

    def head(self, x: ir.Value, classes: int) -> ir.Value:
        arrays = {"weight": self._kernel(classes, channels_of(x), 1, 1), "bias": np.full(classes, _HEAD_BIAS)}
        return self._weighted("Conv", "logits", x, arrays, kernel_shape=[1, 1])

    def _inception(self, x: ir.Value, name: str) -> ir.Value:
        quarter, rest = divmod(channels_of(x), 4)
        if rest:
            raise WidthError(f"{self._stage} needs a multiple of 4 channels, and has {channels_of(x)}")
        narrow = self._conv(x, f"{name}/reduce", quarter)
        sizes = ((3, 2 * quarter), (5, quarter), (7, quarter))
        branches = [self._factorised(narrow, f"{name}/conv{kernel}", channels, kernel) for kernel, channels in sizes]
        y = self._batch_norm(self._op("Concat", f"{name}/concat", *branches, axis=1), f"{name}/bn")
        return self._leaky(self._dropout(y, name), f"{name}/relu")

    def _factorised(self, x: ir.Value, name: str, channels: int, kernel: int) -> ir.Value:
        return self._conv(self._conv(x, f"{name}v", channels, (kernel, 1)), f"{name}h", channels, (1, kernel))

    def _conv(self, x: ir.Value, name: str, channels: int, kernel: tuple[int, int] = (1, 1), **window: Any) -> ir.Value:
        if "auto_pad" not in window:
            window["pads"] = [size // 2 for size in kernel] * 2
        weight = self._kernel(channels, channels_of(x) // window.get("group", 1), *kernel)
        return self._weighted("Conv", name, x, {"weight": weight}, kernel_shape=kernel, **window)

    def _batch_norm(self, x: ir.Value, name: str, momentum: float | None = None) -> ir.Value:
        ones, zeros = np.ones(channels_of(x)), np.zeros(channels_of(x))
        arrays = {"weight": ones, "bias": zeros, "running_mean": zeros, "running_var": ones}
        momentum = self.settings.bn_decay if momentum is None else momentum
        return self._weighted("BatchNormalization", name, x, arrays, epsilon=_EPSILON, momentum=momentum)

    def _dropout(self, x: ir.Value, block: str) -> ir.Value:
        if not self.settings.dropout:
            return x
        return self._op("Dropout", f"{block}/dropout", x, self.settings.dropout, marks={DROPOUT: "channels"})

    def _leaky(self, x: ir.Value, name: str) -> ir.Value:
        return self._op("LeakyRelu", name, x, alpha=_SLOPE)

    def _kernel(self, *shape: int) -> Array:
        self.builder.reserve(f"stage {self._stage}", shape)
        return self._random.standard_normal(shape, np.float32) / np.float32(math.sqrt(math.prod(shape[1:])))

    def _weighted(self, op_type: str, name: str, x: ir.Value, arrays: dict[str, Array], **attributes: Any) -> ir.Value:
        constants = [self.builder.constant(f"{self._stage}/{name}.{role}", array) for role, array in arrays.items()]
        return self._op(op_type, name, x, *constants, marks={MISSING: "weights"}, **attributes)

    def _op(
        self, op_type: str, name: str, *operands: Operand, marks: dict[str, str] | None = None, **attributes: Any
    ) -> ir.Value:
        metadata = marks if self._trains or marks is None else marks | {FROZEN: "true"}
        return self.builder.op(op_type, *operands, name=f"{self._stage}/{name}", metadata=metadata, **attributes)


def build(name: str, settings: NetSettings, image: ImageSettings, classes: int, seed: int = 0) -> Model:
    """The network up to its logits, with Bonnet's initial weights as placeholders."""
    builder = GraphBuilder(name)
    net = Blocks(builder, settings, seed)
    body, head_flag = _ARCHITECTURES[settings.name]
    x = body(net, builder.input("input", (1, image.depth, image.height, image.width)))
    net.stage("head", head_flag)
    preprocessing = Preprocessing(channels="gray" if image.depth == 1 else "bgr", mean=(128,), std=(128,))
    card = Card(task="segment", scores="logits", preprocessing=preprocessing if image.depth in (1, 3) else None)
    return builder.finish([net.head(x, classes)], card)


def _residual(net: Blocks, x: ir.Value) -> ir.Value:
    widths = net.settings.n_k_lyr
    for level, (count, kernel) in enumerate(((2, 3), (4, 5), (4, 7))):
        net.stage(f"down{level + 1}", level)
        x = net.residual(net.down(x, widths[level], 5), count, kernel)
    net.stage("deep", 3)
    x = net.residual(x, 4, 7)
    for level, count in enumerate((4, 4, 2)):
        net.stage(f"up{level + 1}", 5 + level)
        x = net.residual(net.up(x, widths[3 + level]), count, 3)
    return x


def _inception(net: Blocks, x: ir.Value) -> ir.Value:
    widths, counts = net.settings.n_k_lyr, net.settings.n_b_lyr
    for level in range(3):
        net.stage(f"down{level + 1}", level)
        x = net.down(x, widths[level], 3)
        x = net.dense(x, counts[level]) if level < 2 else x
    net.stage("deep", 3)
    for number in range(1, 5):
        x = net.dense(x, counts[2], f"dense{number}")
    for level in range(3):
        net.stage(f"up{level + 1}", 5 + level)
        x = net.dense(net.up(x, widths[3 + level]), counts[3 + level])
    return x


def _mobilenets(net: Blocks, x: ir.Value) -> ir.Value:
    widths, multipliers, counts = net.settings.n_k_lyr[::2], net.settings.n_k_lyr[1::2], net.settings.n_lyr
    encoded = []
    for level in range(3):
        net.stage(f"down{level + 1}", level)
        x = net.inverted(net.down(x, widths[level], 3), counts[level], multipliers[level])
        encoded.append(x)
    for level in range(3):
        net.stage(f"up{level + 1}", 3 + level)
        if level < 2:
            x = net.add(net.up(x, widths[3 + level]), encoded[1 - level], "skip")
        else:
            x = net.up(net.add(x, encoded[0], "skip"), widths[5])
        # Bonnet takes every decoder stage's count from the fifth entry.
        x = net.inverted(x, counts[4], multipliers[3 + level])
    return x


# The function, and the head's place in `train_lyr`.
_ARCHITECTURES = {"bonnet": (_residual, 8), "bonnet_inception": (_inception, 9), "bonnet_mobilenets": (_mobilenets, 6)}
