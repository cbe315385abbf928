"""Removing channels equals zeroing them, in every shared classifier, segmenter and detector, and in the zoo."""

import lzma

import onnx
import pytest

import netkiln
from netkiln import zoo
from netkiln.formats import ReadOptions
from netkiln.passes.dequantize import dequantized

from support import shared
from support.tensorflow import require_tensorflow
from support.thinning import assert_removing_equals_zeroing

pytestmark = pytest.mark.slow

SMALL = {"size": 64}
FILES = {
    "caffe/enet-cityscapes/*.prototxt": SMALL,
    "caffe/lenet-mnist/*.prototxt": {},
    "caffe/mobilenetv2-yolov3-nano-voc/*.prototxt": SMALL,
    "caffe/ultraface-slim-320/*.prototxt": {},
    "caffe/wechat-qr-ssd/*.prototxt": {},
    "darknet/mobilenetv2-yolov3-nano-voc/*.cfg": SMALL,
    "darknet/yolo-fastest-1.1/*.cfg": SMALL,
    "darknet/yolo-fastest-1.1-xl/*.cfg": SMALL,
    **{f"onnx/{name}/*.onnx": {} for name in ("fastestdet", "mnist", "mobilenet-v1-0.25-128", "picodet-s")},
    **{f"onnx/{name}/*.onnx": {} for name in ("prismanet-portrait", "yolox-nano", "yunet-n")},
    **{f"seeded/{name}.onnx.xz": {} for name in ("convnext_atto", "deit_tiny", "efficientnet_b0", "mobilenet_v2")},
    **{f"seeded/yolo11n{kind}.onnx.xz": {} for kind in ("", "-nms", "-obb", "-pose", "-seg")},
    **{f"seeded/{name}.onnx.xz": {} for name in ("segformer_b0", "yolo26n-e2e")},
    "tensorflow/deeplabv3-mnv2-portrait/*.pb": {"size": 513},
    "tensorflow/face-mask-ssd/*.pb": {},
    "tensorflow/unet-nuclei-checkpoint/*.meta": {"outputs": ["Softmax"]},
    **{f"tflite/{name}/*.tflite": {} for name in ("blazeface", "mobilenet-v1-0.5-160-uint8", "person-detect")},
    **{f"tflite/{name}/*.tflite": {} for name in ("selfie-segmentation", "ssd-mobilenet-v1", "yolo26n", "yolov8n")},
    **{f"tflite/{name}.tflite": {} for name in ("mlperf-tiny/kws*", "mlperf-tiny/pretrained*", "yolov8n-seg/*")},
    **{f"tflite/mobilenet-v1-0.25-128/*_{kind}.tflite": {} for kind in "fq"},
}
# The widths in a name change no layer's kind.
ZOO = [name for name in zoo.NAMES if "[" not in name] + ["mobilenet_v1-0.25", "unet-8", "unet-8-bn"]


@pytest.mark.parametrize("pattern", FILES)
def test_in_a_shared_model(pattern):
    if pattern.startswith(("tensorflow", "tflite")):
        require_tensorflow()
    (path,) = shared("models").glob(pattern)
    source = onnx.load_from_string(lzma.decompress(path.read_bytes())) if path.suffix == ".xz" else path
    assert_removing_equals_zeroing(dequantized(netkiln.load(source, **FILES[pattern])))


@pytest.mark.parametrize("name", ZOO)
def test_in_the_zoo(name):
    assert_removing_equals_zeroing(zoo.create(name, ReadOptions(size=(64, 64)), pretrained=False))
