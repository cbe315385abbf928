"""SegNet and SegNet-Basic (Badrinarayanan, Kendall and Cipolla, 2015), under the layer names of their Caffe files.

They are spelled as prototxt, so that they take caffemodels and can be written as Caffe files.
"""

from pathlib import Path

from netkiln.formats import ReadOptions
from netkiln.model import Card, Model, Preprocessing

SEGNETS = ("segnet", "segnet-basic")

_CLASSES = 11
# VGG-16's: the channels and the number of convolutions at each level.
_LEVELS = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))
_BASIC_LEVELS, _BASIC_CHANNELS, _BASIC_KERNEL = 4, 64, 7
_CARD = Card(task="segment", scores="logits", preprocessing=Preprocessing(channels="bgr"))


class _Prototxt:
    """A chain of layers, each of which reads the one before."""

    def __init__(self) -> None:
        self.lines = ['input: "data" input_dim: 1 input_dim: 3 input_dim: 360 input_dim: 480']
        self._blob = "data"

    def layer(self, kind: str, name: str, fields: str = "", *, in_place: bool = False) -> None:
        top = self._blob if in_place else name
        self.lines.append(f'layer {{ name: "{name}" type: "{kind}" bottom: "{self._blob}" top: "{top}" {fields} }}')
        self._blob = top

    def conv(self, name: str, channels: int, kernel: int) -> None:
        window = f"num_output: {channels} kernel_size: {kernel} pad: {kernel // 2}"
        self.layer("Convolution", name, f"convolution_param {{ {window} }}")

    def unit(self, suffix: str, channels: int, kernel: int, *, relu: bool = True) -> None:
        self.conv(f"conv{suffix}", channels, kernel)
        self.layer("BN", f"conv{suffix}_bn", in_place=True)
        if relu:
            self.layer("ReLU", f"relu{suffix}", in_place=True)

    def pool(self, level: int) -> None:
        self.layer("Pooling", f"pool{level}", f'top: "pool{level}_mask" pooling_param {{ kernel_size: 2 stride: 2 }}')

    def unpool(self, level: int) -> None:
        self.layer("Upsample", f"upsample{level}", f'bottom: "pool{level}_mask"')


def segnet(name: str, options: ReadOptions) -> Model:
    """`options.weights` is a training snapshot, whose last layer sets the number of classes."""
    # Imported here because `load` imports the zoo for every model.
    from netkiln.formats.caffe.caffemodel import read_caffemodel
    from netkiln.formats.caffe.prototxt import parse
    from netkiln.formats.caffe.reader import NetworkFile, read_network

    net = _Prototxt()
    head, kernel = _basic(net) if name == "segnet-basic" else _full(net)
    saved = read_caffemodel(options.weights) if options.weights else []
    net.conv(head, next((layer.blobs[0].shape[0] for layer in saved if layer.name == head), _CLASSES), kernel)
    text = "\n".join(net.lines)
    file = NetworkFile(Path(name), text, parse(text, name))
    model, _ = read_network(file, ReadOptions(options.weights, options.size), options.weights)
    return model.with_card(_CARD)


def _basic(net: _Prototxt) -> tuple[str, int]:
    """Adds all but the last layer, and returns that one's name and kernel."""
    net.layer("LRN", "norm", "lrn_param { local_size: 5 alpha: 0.0001 beta: 0.75 }")
    for level in range(1, _BASIC_LEVELS + 1):
        net.unit(str(level), _BASIC_CHANNELS, _BASIC_KERNEL)
        net.pool(level)
    for level in range(_BASIC_LEVELS, 0, -1):
        net.unpool(level)
        net.unit(f"_decode{level}", _BASIC_CHANNELS, _BASIC_KERNEL, relu=False)
    return "conv_classifier", 1


def _full(net: _Prototxt) -> tuple[str, int]:
    levels = list(enumerate(_LEVELS, 1))
    for level, (channels, count) in levels:
        for number in range(1, count + 1):
            net.unit(f"{level}_{number}", channels, 3)
        net.pool(level)
    for level, (channels, count) in reversed(levels):
        net.unpool(level)
        for number in range(count, 1, -1):
            net.unit(f"{level}_{number}_D", channels, 3)
        if level > 1:
            net.unit(f"{level}_1_D", _LEVELS[level - 2][0], 3)
    return "conv1_1_D", 3
