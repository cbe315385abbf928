"""The networks that are timed. To add one, add a row."""

import lzma
import os
import tempfile
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import netkiln
from netkiln import zoo
from netkiln.errors import UsageError


@dataclass(frozen=True)
class Network:
    name: str
    # Each group has its own geometric mean.
    group: str
    # A zoo name, or a path: absolute, or inside the test data folder.
    source: str
    # For `netkiln.load`. The preprocessing gives the input its real range.
    options: dict[str, Any] = field(default_factory=dict)


def _pixels(channels: str, std: float) -> dict[str, Any]:
    return {"channels": channels, "mean": (0.0,), "std": (std,)}


def _today(name: str, **options: Any) -> Network:
    return Network(name, "today", f"models/seeded/{name}.onnx.xz", options)


NETWORKS = (
    Network("resnet18", "main", "resnet18"),
    Network("mobilenet_v1", "main", "mobilenet_v1"),
    Network("yolov4-tiny", "main", "formats/darknet/yolov4-tiny.cfg", {"size": (416, 416)}),
    Network("unet-64", "main", "unet-64"),
    Network("unet-8-bn", "main", "unet-8-bn"),
    Network("bonnet", "main", "bonnet", {"size": (384, 192)}),
    _today("yolo11n"),
    _today("yolo11n-seg"),
    _today("mobilenet_v2", preprocess="imagenet"),
    _today("efficientnet_b0", preprocess="imagenet"),
    _today("convnext_atto", preprocess="imagenet"),
    _today("deit_tiny", preprocess="imagenet"),
    _today("segformer_b0", preprocess="imagenet"),
    Network("yolo-fastest-1.1", "small", "models/darknet/yolo-fastest-1.1/yolo-fastest-1.1.cfg"),
    Network("yolox-nano", "small", "models/onnx/yolox-nano/yolox_nano.onnx", _pixels("bgr", 1)),
    Network("fastestdet", "small", "models/onnx/fastestdet/FastestDet.onnx", _pixels("bgr", 255)),
    Network("yunet-n", "small", "models/onnx/yunet-n/yunet_n_320_320.onnx", _pixels("bgr", 1)),
    Network("prismanet-portrait", "small", "models/onnx/prismanet-portrait/prisma_nchw.onnx", _pixels("rgb", 255)),
    # Cut before its NMS, where the usual export ends.
    Network("yolo11n-320", "other", "models/seeded/yolo11n-nms.onnx.xz", {"outputs": ["/model/model.23/Concat_3"]}),
    Network("resnet50", "other", "resnet50"),
    Network("segnet-basic", "other", "segnet-basic"),
    Network("enet", "other", "models/caffe/enet-cityscapes/enet_deploy_final.prototxt", _pixels("bgr", 1)),
    Network("yolov4", "other", "formats/darknet/yolov4.cfg", {"size": (416, 416)}),
)


def select(names: list[str]) -> list[Network]:
    """Each name is a row, a group, `all`, or any other zoo name or model file."""
    chosen: dict[str, Network] = {}
    for name in names:
        rows = [network for network in NETWORKS if name in (network.name, network.group, "all")]
        if not rows and not zoo.is_known(name) and not Path(name).is_file():
            known = dict.fromkeys(label for network in NETWORKS for label in (network.group, network.name))
            raise UsageError(f"{name} is not a network, a group or a file", f"Choose from all, {', '.join(known)}.")
        source = name if zoo.is_known(name) else str(Path(name).absolute())
        chosen |= {network.name: network for network in rows or [Network(name, "other", source)]}
    return list(chosen.values())


def shared_path(name: str) -> Path:
    """A path inside the test data folder."""
    path = Path(os.environ.get("NETKILN_TEST_DATA", Path(__file__).parents[2] / "shared")) / name
    if not path.exists():
        raise UsageError(f"{path.name} is absent; set NETKILN_TEST_DATA to the folder that holds {name}")
    return path


def load(network: Network) -> netkiln.Model:
    """The network with its trained weights, or with seeded ones where it has none."""
    source = network.source if zoo.is_known(network.source) else shared_path(network.source)
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
        warnings.simplefilter("ignore", netkiln.NetkilnWarning)
        if isinstance(source, Path) and source.suffix == ".xz":
            packed, source = source, Path(folder, source.stem)
            source.write_bytes(lzma.decompress(packed.read_bytes()))
        try:
            return netkiln.load(source, random_weights=True, **network.options)
        except zoo.OfflineError:
            return zoo.create(network.source, pretrained=False)
