"""Built-in architectures, asked for by name."""

import re

from netkiln.errors import SeededWeightsWarning, UsageError, warn
from netkiln.formats import ReadOptions
from netkiln.model import Model
from netkiln.passes.seed import seed_missing
from netkiln.passes.size import set_size
from netkiln.zoo.bonnet import BONNETS, bonnet
from netkiln.zoo.mobilenet import mobilenet_v1
from netkiln.zoo.resnet import resnet, resnet_seg
from netkiln.zoo.segnet import SEGNETS, segnet
from netkiln.zoo.unet import unet
from netkiln.zoo.weights import OfflineError, fetch, fill_weights, imagenet_labels, read_tensors

__all__ = ["NAMES", "OfflineError", "create", "is_known"]

# As shown to users.
NAMES = ("resnet18", "resnet50", "resnet18-seg", "mobilenet_v1[-WIDTH]", "unet[-WIDTH][-bn]", *SEGNETS, *BONNETS)

_NAME = re.compile(
    r"resnet18-seg|resnet(?P<depth>18|50)|mobilenet_v1(-(?P<multiplier>\d*\.?\d+))?|unet(-(?P<width>\d+))?(?P<bn>-bn)?",
    re.ASCII,
)
_REPOSITORIES = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
_REPOSITORIES["resnet18-seg"] = _REPOSITORIES["resnet18"]
_IMAGENET_CLASSES = 1000
_VOC_CLASSES = 21


def is_known(name: str) -> bool:
    return name in SEGNETS or name in BONNETS or _NAME.fullmatch(name) is not None


def create(name: str, options: ReadOptions | None = None, *, pretrained: bool = True) -> Model:
    """The network with the weights of `options.weights`, else trained ones from the hub, else seeded ones.

    Raises OfflineError if trained weights exist but cannot be fetched. `pretrained=False` never asks the hub, and
    seeds without a warning.
    """
    options = options or ReadOptions()
    repository = _REPOSITORIES.get(name) if pretrained else None
    path = options.weights or (fetch(repository, "model.safetensors") if repository else None)
    if name in SEGNETS:
        # Unpooling fixes the size, so these are built at the one that is asked for.
        model = segnet(name, options) if path else seed_missing(segnet(name, options), options.seed)
    elif path:
        tensors = read_tensors(path)
        if name == "resnet18-seg":
            # A classifier's weights fill the encoder.
            tensors = {key: array for key, array in tensors.items() if not key.startswith("fc.")}
        model = fill_weights(_architecture(name, {key: array.shape for key, array in tensors.items()}), tensors, path)
        if repository and model.output_shapes == {"fc": (1, _IMAGENET_CLASSES)}:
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
    if name in BONNETS:
        return bonnet(name, stored.get("head/logits.weight", (0,))[0])
    match = _NAME.fullmatch(name)
    if not match:
        raise UsageError(f"{name} is not in the zoo", f"It has {', '.join(NAMES)}.")
    width = float(match["multiplier"] or match["width"] or 1)
    # Beyond these, the weights do not fit one ONNX file.
    largest = 8 if match["multiplier"] else 256
    if not 0 < width <= largest:
        raise UsageError(f"{name}: the width must be above 0 and at most {largest}")

    def classes(head: str, default: int) -> int:
        return (stored.get(f"{head}.weight") or (0,))[0] or default

    if name == "resnet18-seg":
        return resnet_seg(name, classes("head", _VOC_CLASSES))
    if match["depth"]:
        return resnet(name, int(match["depth"]), classes("fc", _IMAGENET_CLASSES))
    if name.startswith("mobilenet_v1"):
        return mobilenet_v1(name, width, classes("Logits", _IMAGENET_CLASSES))
    batch_norm = bool(match["bn"])
    return unet(name, int(match["width"] or 64), classes("output", 3 if batch_norm else 22), batch_norm=batch_norm)
