"""Built-in architectures, asked for by name."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from netkiln.errors import SeededWeightsWarning, UsageError, warn
from netkiln.formats import ReadOptions
from netkiln.model import Model
from netkiln.passes.seed import seed_missing
from netkiln.passes.size import set_size
from netkiln.zoo.bonnet import BONNETS, bonnet
from netkiln.zoo.inverted import efficientnet_b0, mobilenet_v3_small, mobilenet_v4_small
from netkiln.zoo.mobilenet import mobilenet_v1
from netkiln.zoo.pyramids import mobilenet_v4_det, mobilenet_v4_seg, resnet_seg
from netkiln.zoo.resnet import resnet
from netkiln.zoo.segnet import SEGNETS, segnet
from netkiln.zoo.unet import unet
from netkiln.zoo.weights import OfflineError, fetch, fill_weights, imagenet_labels, read_tensors

__all__ = ["NAMES", "OfflineError", "create", "is_known"]

_IMAGENET_CLASSES = 1000
_VOC_CLASSES, _COCO_CLASSES = 21, 80
_MOBILENET_V4 = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
_MOBILENET_V4_TOP = ("blocks.4.", "conv_head.", "norm_head.", "classifier.")


@dataclass(frozen=True)
class _Trained:
    """A network with weights on the hub."""

    # From its name and its number of classes.
    build: Callable[[str, int], Model]
    repository: str
    # The last layer, whose stored shape gives that number.
    head: str = "classifier"
    classes: int = _IMAGENET_CLASSES
    # The layers of the repository's classifier that it does without.
    unused: tuple[str, ...] = ()


_TRAINED = {
    "resnet18": _Trained(lambda name, classes: resnet(name, 18, classes), "timm/resnet18.a1_in1k", "fc"),
    "resnet50": _Trained(lambda name, classes: resnet(name, 50, classes), "timm/resnet50.a1_in1k", "fc"),
    "resnet18-seg": _Trained(resnet_seg, "timm/resnet18.a1_in1k", "head", _VOC_CLASSES, unused=("fc.",)),
    "mobilenetv3-small": _Trained(mobilenet_v3_small, "timm/mobilenetv3_small_100.lamb_in1k"),
    "mobilenetv4-small": _Trained(mobilenet_v4_small, _MOBILENET_V4),
    "mobilenetv4-seg": _Trained(mobilenet_v4_seg, _MOBILENET_V4, "head", _VOC_CLASSES, _MOBILENET_V4_TOP),
    "mobilenetv4-det": _Trained(mobilenet_v4_det, _MOBILENET_V4, "head1.classes", _COCO_CLASSES, _MOBILENET_V4_TOP),
    "efficientnet-b0": _Trained(efficientnet_b0, "timm/efficientnet_b0.ra_in1k"),
}
# As shown to users.
NAMES = (*_TRAINED, "mobilenet_v1[-WIDTH]", "unet[-WIDTH][-bn]", *SEGNETS, *BONNETS)
_NAME = re.compile(r"mobilenet_v1(-(?P<multiplier>\d*\.?\d+))?|unet(-(?P<width>\d+))?(?P<bn>-bn)?", re.ASCII)


def is_known(name: str) -> bool:
    return name in _TRAINED or name in SEGNETS or name in BONNETS or _NAME.fullmatch(name) is not None


def create(name: str, options: ReadOptions | None = None, *, pretrained: bool = True) -> Model:
    """The network with the weights of `options.weights`, else trained ones from the hub, else seeded ones.

    Raises OfflineError if trained weights exist but cannot be fetched. `pretrained=False` never asks the hub, and
    seeds without a warning.
    """
    options = options or ReadOptions()
    trained = _TRAINED.get(name)
    repository = trained.repository if trained and pretrained else None
    path = options.weights or (fetch(repository, "model.safetensors") if repository else None)
    if name in SEGNETS:
        # Unpooling fixes the size, so these are built at the one that is asked for.
        model = segnet(name, options) if path else seed_missing(segnet(name, options), options.seed)
    elif path:
        unused = trained.unused if trained else ()
        tensors = {key: array for key, array in read_tensors(path).items() if not key.startswith(unused)}
        model = fill_weights(_architecture(name, {key: array.shape for key, array in tensors.items()}), tensors, path)
        if repository and [*model.output_shapes.values()] == [(1, _IMAGENET_CLASSES)]:
            model = model.with_card(model.card.replace(labels=imagenet_labels()))
    else:
        # Seeding at the default size gives one set of weights for every size.
        model = seed_missing(_architecture(name, {}), options.seed)
    if options.size and options.size != model.size:
        model = set_size(model, options.size)
    if pretrained and not path:
        caution = "its speed is real, and its answers mean nothing"
        warn(f"{name} has no trained weights, so it gets seeded ones: {caution}", SeededWeightsWarning)
    return model


def _architecture(name: str, stored: dict[str, tuple[int, ...]]) -> Model:
    """The network with placeholders. A head among the `stored` shapes sets the number of classes."""

    def classes(head: str, default: int) -> int:
        return (stored.get(f"{head}.weight") or (0,))[0] or default

    if trained := _TRAINED.get(name):
        return trained.build(name, classes(trained.head, trained.classes))
    if name in BONNETS:
        return bonnet(name, classes("head/logits", 0))
    match = _NAME.fullmatch(name)
    if not match:
        raise UsageError(f"{name} is not in the zoo", f"It has {', '.join(NAMES)}.")
    width = float(match["multiplier"] or match["width"] or 1)
    # Beyond these, the weights do not fit one ONNX file.
    largest = 8 if match["multiplier"] else 256
    if not 0 < width <= largest:
        raise UsageError(f"{name}: the width must be above 0 and at most {largest}")
    if name.startswith("mobilenet_v1"):
        return mobilenet_v1(name, width, classes("Logits", _IMAGENET_CLASSES))
    batch_norm = bool(match["bn"])
    return unet(name, int(match["width"] or 64), classes("output", 3 if batch_norm else 22), batch_norm=batch_norm)
