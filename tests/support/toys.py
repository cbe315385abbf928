"""Pictures, data sets and networks whose right answers can be worked out by hand."""

import io

import numpy as np
from PIL import Image

from netkiln.model import Card, Decoding, Preprocessing
from netkiln.ops.builder import GraphBuilder

PRIMARIES = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
UNIT = Preprocessing(std=(255,))


def save(path, content, **options):
    """Writes text, bytes, an array or a Pillow image, and makes the folders above it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    else:
        (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(path, **options)
    return path


def plain(color, width=16, height=12):
    return np.full((height, width, 3), PRIMARIES.get(color, color), np.uint8)


def noise(seed, width=16, height=12):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def jpeg(rgb, **options):
    buffer = io.BytesIO()
    Image.fromarray(rgb).save(buffer, "JPEG", quality=95, **options)
    return buffer.getvalue()


def stripes(*values, width=12, height=8):
    """A mask of equally wide upright stripes."""
    return np.repeat(np.array(values, np.uint8), width // len(values))[None].repeat(height, axis=0)


def painted(mask):
    """The photo in which `color_segmenter` finds this mask."""
    return np.array(list(PRIMARIES.values()), np.uint8)[mask]


def color_classifier(labels=tuple(PRIMARIES), preprocessing=UNIT):
    """Class 0, 1 or 2 by the strongest channel."""
    builder = GraphBuilder("colors")
    pooled = builder.op("GlobalAveragePool", builder.input("image", (1, 3, 8, 8)), name="pool")
    scores = builder.op("Flatten", pooled, name="scores")
    return builder.finish([scores], Card(task="classify", labels=labels, preprocessing=preprocessing))


def color_segmenter(labels=tuple(PRIMARIES), size=(12, 8), blur=1):
    """Each pixel's strongest channel, after a box blur that pads with zeros. Green gains where it sees padding."""
    builder = GraphBuilder("painter")
    image = builder.input("image", (1, 3, size[1], size[0]))
    weight = np.ones((3, 1, blur, blur), np.float32) * np.array([1, 0.9, 1], np.float32).reshape(3, 1, 1, 1)
    bias = np.array([0, 0.05 * blur * blur, 0], np.float32)
    scores = builder.op("Conv", image, weight, bias, name="scores", group=3, pads=[blur // 2] * 4)
    return builder.finish([scores], Card(task="segment", labels=labels, preprocessing=UNIT))


def fixed_detector(boxes, labels):
    """Finds the same (class, score, left, top, right, bottom) in every image. The input is 32x32."""
    fields = np.zeros((1, 4 + len(labels), 21), np.float32)
    for cell, (index, score, left, top, right, bottom) in enumerate(boxes):
        fields[0, :4, cell] = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
        fields[0, 4 + index, cell] = score
    builder = GraphBuilder("finder")
    pooled = builder.op("GlobalAveragePool", builder.input("image", (1, 3, 32, 32)), name="pool")
    flat = builder.op("Flatten", pooled, name="flat")
    output = builder.op("Gemm", flat, np.full((3, fields.size), 1e-30, np.float32), fields.ravel(), name="fields")
    output = builder.op("Reshape", output, np.array(fields.shape), name="boxes")
    decoding = Decoding(layout="yolov8", classes=len(labels))
    return builder.finish([output], Card(task="detect", labels=labels, preprocessing=UNIT, decoding=decoding))


def voc_xml(*boxes, size=(16, 12)):
    """Each box is (name, left, top, right, bottom), perhaps with 1 for difficult. The first is on line 3.

    They are edges, from 0. The file gets what VOC writes: the first and last pixels, from 1.
    """
    boxes = [
        (
            name,
            *(low + (isinstance(low, int) and low < high) for low, high in ((x, right), (y, bottom))),
            right,
            bottom,
            *rest,
        )
        for name, x, y, right, bottom, *rest in boxes
    ]
    objects = [
        f"<object><name>{name}</name><difficult>{sum(difficult)}</difficult><bndbox><xmin>{left}</xmin>"
        f"<ymin>{top}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
        for name, left, top, right, bottom, *difficult in boxes
    ]
    sizes = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return "\n".join(["<annotation>", sizes, *objects, "</annotation>\n"])
