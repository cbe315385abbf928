"""Bonnet's three architectures (Milioto and Stachniss, 2019)."""

import onnx_ir as ir

from netkiln.formats.bonnet.blocks import Blocks
from netkiln.formats.bonnet.settings import ImageSettings, NetSettings
from netkiln.model import Card, Model, Preprocessing
from netkiln.ops.builder import GraphBuilder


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
