"""Small files under the names that the docs' examples use."""

import shutil
from importlib import import_module
from pathlib import Path

import cv2
import numpy as np

import netkiln
from netkiln import formats
from netkiln.data.images import read_image
from netkiln.data.video import VideoWriter

from support import bonnet, lessons, n2d2, toys
from support.caffe import caffemodel, conv, data, layer, noise
from support.cell_detectors import cell_detector
from support.detectors import block_photos, small_detector
from support.onnx_text import onnx_model, saved, weights
from support.tensorflow import require_tensorflow, small_unet

LABELS = tuple(toys.PRIMARIES)


def _copies(source, *names):
    for name in names:
        (shutil.copytree if source.is_dir() else shutil.copy)(source, source.parent / name)


def _common(folder):
    _copies(lessons.class_set(folder / "photos", 7), "labelled", "val", "new-photos")
    _copies(toys.save(folder / "photo.jpg", toys.noise(0, 64, 48)), "dog.jpg", "site.jpg", "street.png")
    video = VideoWriter(folder / "clip.mp4", toys.noise(0, 64, 48), 30)
    for index in range(4):
        video.write(np.roll(read_image(folder / "dog.jpg"), index, 1))
    video.close()
    _copies(folder / "clip.mp4", "street.mp4", "test.mp4", "drive.mp4")
    lessons.mask_set(folder / "camvid", size=(64, 64))
    shutil.copytree(folder / "camvid", folder / "datasets" / "camvid")
    _copies(toys.save(folder / "labels.txt", "\n".join(LABELS)), "classes.txt")
    lessons.classifier(labels=LABELS).save(folder / "model.onnx")
    lessons.segmenter(labels=LABELS).save(folder / "unet.onnx")
    lessons.wide_segmenter().save(folder / "wide.onnx")
    netkiln.quantize(netkiln.load(folder / "model.onnx"), "int8", folder / "photos", verify=False).save(
        folder / "small.onnx"
    )


def _darknet(folder):
    blocks = block_photos(folder / "bccd")
    toys.save(folder / "fire_train.txt", "\n".join(map(str, sorted(blocks.glob("images/train/*")))))
    toys.save(folder / "obj.names", "\n".join(LABELS))
    settings = "classes=3\ntrain=fire_train.txt\nvalid=fire_train.txt\nnames=obj.names\nbackup=backup\n"
    _copies(toys.save(folder / "obj.data", settings), "fire.data", "coco.data")
    cfg = small_detector(folder, "batch=2 subdivisions=1 max_batches=2", classes=3)
    formats.write(netkiln.load(cfg, random_weights=True), folder / "fire.cfg")
    for name in ("yolov4", "yolov4-tiny", "yolov4-tiny-custom", "yolo-fastest-1.1"):
        _copies(folder / "fire.cfg", f"{name}.cfg")
        _copies(folder / "fire.weights", f"{name}.weights")
    (folder / "backup").mkdir()
    _copies(folder / "fire.weights", "fire_best.weights", "backup/fire_best.weights")
    # The header, and the first layer.
    toys.save(folder / "yolov4-tiny.conv.29", (folder / "fire.weights").read_bytes()[: 20 + 4 * 8 * (4 + 27)])


def _detection(folder):
    cell_detector("yolox", ("cat", "dog")).save(folder / "yolox_nano.onnx")
    for number in range(10):
        photo = 96 + toys.noise(number, 64, 64) // 4
        boxes = [(name, 2 + 20 * i, number, 12 + 20 * i + number // 2, 30 + i) for i, name in enumerate(LABELS)]
        for name, left, top, right, bottom in boxes:
            photo[top:bottom, left:right] = toys.PRIMARIES[name]
        toys.save(folder / "cells" / "JPEGImages" / f"{number}.jpg", photo)
        toys.save(folder / "cells" / "Annotations" / f"{number}.xml", toys.voc_xml(*boxes, size=(64, 64)))


def _caffe(folder):
    rows = [f"camvid/train/{number}.png camvid/trainannot/{number}.png" for number in range(4)]
    toys.save(folder / "lists" / "train.txt", "\n".join(str(folder / row).replace(" ", f" {folder}/") for row in rows))
    shutil.copytree(folder / "lists", folder / "CamVid", dirs_exist_ok=True)
    source = 'dense_image_data_param { source: "CamVid/train.txt" batch_size: 2 }'
    body = conv("conv", "data", 3, 'kernel_size: 1 weight_filler { type: "msra" }')
    ends = layer("SoftmaxWithLoss", "loss", "conv label") + layer("Accuracy", "score", "conv label", "", "accuracy")
    start, norm = layer("DenseImageData", "data", "", source, "data label"), layer("BN", "bn", "conv", "", "conv")
    toys.save(folder / "segnet_train.prototxt", start + body + norm + ends)
    toys.save(folder / "train_val.prototxt", start + body + ends)
    toys.save(folder / "deploy.prototxt", data(1, 3, 8, 8) + body)
    solver = 'net: "segnet_train.prototxt" base_lr: 0.01 lr_policy: "fixed" max_iter: 2 snapshot_prefix: "trained"'
    _copies(toys.save(folder / "segnet_solver.prototxt", solver), "segnet_basic_solver.prototxt")
    toys.save(folder / "camvid12.png", toys.noise(0, 256, 1))
    blobs = {"conv": [0.01 * noise(3, 3, 1, 1), noise(3)]}
    plain = toys.save(folder / "deploy.caffemodel", caffemodel(blobs))
    _copies(plain, "net.caffemodel", "net_iter_4000.caffemodel", "VGG_ILSVRC_16_layers.caffemodel")
    statistics = {"bn": [np.ones((1, 3, 1, 1)), np.zeros((1, 3, 1, 1))]}
    toys.save(folder / "segnet_iter_40000.caffemodel", caffemodel(blobs | statistics))


def _bonnet(folder):
    bonnet.write_images(folder / "dataset")
    for place in (folder, folder / "other", folder / "cfg" / "cityscapes"):
        place.mkdir(parents=True, exist_ok=True)
        settings = bonnet.DATA.replace("/cache/datasets", str(folder)), bonnet.TRAIN.replace("100000", "1")
        _copies(bonnet.write_files(place, bonnet.NET, *settings), "net_bonnet.yaml")
        _copies(place / "train.yaml", "train_bonnet.yaml")


def _n2d2(folder):
    n2d2.write_color_classes(folder / "colors", count=20)
    database = n2d2.sections(database="Type=DIR_Database | DataPath=colors | Learn=0.4 | Validation=0.3")
    model = netkiln.load(n2d2.write_ini(folder, database, n2d2.SMALL_NETWORK), random_weights=True)
    formats.write(model, folder / "seeded.ini")
    (folder / "seeded_weights").rename(folder / "weights_validation")


def _tensorflow(folder):
    require_tensorflow()
    (folder / "model.onnx").unlink()  # An example writes it.
    tf = import_module("tensorflow")
    network, v1 = small_unet(tf), tf.compat.v1
    network.save(folder / "model.keras")
    network.export(folder / "exported", verbose=False)
    converter = tf.lite.TFLiteConverter.from_keras_model(network)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: [[weights(1, 16, 12, 3)]]
    toys.save(folder / "mobilenet_quant.tflite", converter.convert())
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x = v1.placeholder(tf.float32, (None, 8, 8, 3), "input")
        with v1.name_scope("conv2d_6"):
            x = tf.nn.relu(tf.nn.conv2d(x, v1.Variable(weights(1, 1, 3, 3)), 1, "SAME"))
        tf.identity(x, "output")
        session.run(v1.global_variables_initializer())
        for name in ("model.ckpt", "deployfinal.ckpt"):
            v1.train.Saver().save(session, str(folder / name))
        frozen = v1.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["output"])
    _copies(toys.save(folder / "frozen.pb", frozen.SerializeToString()), "frozen_graph.pb")


def _cards(folder):
    body = "p = GlobalAveragePool(x); f = Flatten(p); g = Gemm(f, w); y = Reshape(g, cells)"
    saved(onnx_model((1, 3, 32, 32), body, w=weights(3, 21 * 7) / 255, cells=[1, 21, 7]), folder / "yolox.onnx")
    toys.save(folder / "card.yaml", "preprocessing: {channels: bgr}\ndecoding: {layout: yolox, classes: 2}\n")


def _checking(folder):
    netkiln.check(netkiln.load(folder / "model.onnx"), folder / "photos" / "red", dump=folder / "device")


def _deep_photos(folder):
    shutil.copy(folder / "model.onnx", folder / "thermal.onnx")
    (folder / "frames").mkdir()
    random = np.random.default_rng(0)
    cv2.imwrite(str(folder / "frames" / "0.png"), random.integers(7700, 7900, (12, 16), np.uint16))
    cv2.imwrite(str(folder / "scan.tif"), random.integers(0, 4096, (48, 64, 3), np.uint16))


def _trained(folder):
    (folder / "small.onnx").unlink()  # An example writes it.
    netkiln.load(folder / "fire.cfg").save(folder / "run" / "best.onnx")


def _teacher(folder):
    lessons.segmenter(labels=LABELS).save(folder / "large" / "best.onnx")


def _zoo(folder):
    from safetensors.numpy import save_file

    model = netkiln.load("resnet18")
    save_file({name: np.array(array) for name, array in lessons.weights_of(model).items()}, "finetuned.safetensors")
    toys.save(folder / "classes.txt", "\n".join(map(str, range(1000))))


_MORE = {
    "bonnet": [_bonnet],
    "bonnet-commands": [_bonnet],
    "caffe": [_caffe],
    "caffe-commands": [_caffe],
    "cards": [_cards],
    "checking": [_checking],
    "darknet-training": [_detection],
    "detection": [_detection],
    "distillation": [_teacher],
    "n2d2": [_n2d2],
    "ncsdk": [_caffe, _tensorflow],
    "quantization-aware": [_trained],
    "running": [_deep_photos],
    "tensorflow": [_tensorflow],
    "zoo": [_zoo],
}


def write_files_for(page, folder):
    for write in (_common, _darknet, *_MORE.get(page, ())):
        write(folder)


def names_for(page):
    """What a page's Python takes as given."""
    names = {path.stem: netkiln.load(path) for path in map(Path, ("model.onnx", "small.onnx")) if path.exists()}
    if page == "onnx":
        names["module"] = import_module("torch").nn.Conv2d(3, 4, 3)
    return names | {"netkiln": netkiln, "samples": "photos"}
