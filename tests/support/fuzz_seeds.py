"""Small valid files for each parser, which use as many of its features as they can."""

import io
import json
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx
from PIL import Image

import netkiln
from netkiln.ops.builder import GraphBuilder

from support import caffe, n2d2


def _encoded(files):
    return {name: text.encode() if isinstance(text, str) else text for name, text in files.items()}


@dataclass
class Seed:
    """Files by their paths. `read` takes their folder, and `targets` are the files to damage: all, if none is named."""

    read: Callable
    files: dict
    targets: tuple = ()
    fixed: dict = field(default_factory=dict)

    def __post_init__(self):
        self.files, self.fixed = _encoded(self.files), _encoded(self.fixed)
        self.targets = self.targets or tuple(self.files)


def _loads(name, **options):
    return lambda folder: netkiln.load(folder / name, **options).to_proto()


def _audits(name):
    return lambda folder: netkiln.audit(folder / name, threads=1)


_NET = "[net] width=8 height=8 channels=3"
_DETECTOR = f"""{_NET} letter_box=1 [convolutional] batch_normalize=1 filters=4 size=3 stride=1 pad=1 activation=leaky
    [maxpool] size=2 stride=2 [convolutional] filters=14 size=1 activation=linear
    [yolo] mask=1,2 anchors=1,2,3,4,5,6 classes=2 num=3 scale_x_y=1.05 nms_kind=diounms beta_nms=0.6 new_coords=1"""
_CLASSIFIER = f"""{_NET} [crop] crop_width=2 crop_height=2 noadjust=0 [connected] output=4 batch_normalize=1
    activation=relu dontloadscales=0 [dropout] probability=0.5 [batchnorm] dontload=0
    [softmax] groups=2 temperature=2 [cost]"""
_CFGS = [
    _DETECTOR,
    _CLASSIFIER,
    f"""{_NET} [convolutional] filters=4 size=3 padding=1 dilation=2 activation=mish antialiasing=1 stride_x=2
    stride_y=2 [route] layers=-1 groups=2 group_id=1 [upsample] stride=2 scale=2 [local_avgpool]
    size=2 stride=2 padding=0 [shortcut] from=0 weights_type=per_channel weights_normalization=softmax
    activation=swish [route] layers=-1,0 [conv] filters=11 activation=linear [Gaussian_yolo] classes=2 num=1""",
    f"""{_NET} [conv] filters=4 groups=1 activation=logistic [conv] filters=4 [conv] filters=4 share_index=-1 [avgpool]
    [scale_channels] from=-2 scale_wh=0 [sam] from=1 [reorg] stride=2 [reorg3d] stride=2 [activation] activation=stair
    [conv] filters=7 [region] classes=2 num=1 anchors=1.5,2 softmax=1 coords=4 tree=net.tree""",
    "[net] inputs=6 [connected] output=28 activation=tanh [detection] classes=2 side=2 num=1 sqrt=1",
    f"{_NET} [max] size=3 stride=2 padding=2 antialiasing=2 [avg] [soft]",
]


def _lines(words):
    return "\n".join(words.split()) + "\n"


def cfg():
    beside = {"net.tree": "a -1\nb 0\n", "net.names": "a\nb\n", "net.data": "classes = 2\nnames = net.names\n"}
    seeds = [Seed(_loads("net.cfg"), {"net.cfg": _lines(text)}, fixed=beside) for text in _CFGS]
    return [*seeds, Seed(_loads("net.cfg", size=(16, 16)), {"net.cfg": _lines(_CFGS[3]), **beside})]


def darknet_weights():
    headers = [struct.pack("<3iQ", 0, 2, 5, 64), struct.pack("<3iI", 0, 1, 0, 64), struct.pack("<3fI", 1e-3, 0.9, 0, 1)]
    return [
        Seed(
            _loads("net.cfg", dialect=dialect),
            {"net.weights": header + np.linspace(0.1, 1, count, dtype="<f4").tobytes()},
            fixed={"net.cfg": _lines(text)},
        )
        for text, count in ((_DETECTOR, 4 * 31 + 14 * 5), (_CLASSIFIER, 4 * 16 + 16))
        for header, dialect in zip(headers, (None, "redmon", None), strict=True)
    ]


def _chain(start, *layers):
    """Each layer is (type, settings), and then its bottoms and tops if they are not the layer before it and itself."""
    text = start
    for index, (kind, settings, *ends) in enumerate(layers):
        bottoms, tops = (*ends, None)[:2] if ends else (f"l{index - 1}" if index else "data", None)
        text += caffe.layer(kind, f"l{index}", bottoms, settings, tops)
    # A field on each line, so that taking lines away or lending them keeps the syntax.
    return re.sub(r'(\{|\}|: (?:"[^"]*"|\S+)) ', "\\1\n", text)


_DATA = caffe.data(1, 3, 6, 6)
_CONV = "convolution_param { num_output: 2 kernel_size: 1 pad: 0 stride: 1 group: 1 dilation: 1 bias_term: true }"
_WEIGHTED = _chain(
    _DATA,
    ("Convolution", _CONV + " param { lr_mult: 1 decay_mult: 0 }"),
    ("BN", "bn_param { bn_mode: INFERENCE }"),
    ("BatchNorm", "batch_norm_param { eps: 0.001 use_global_stats: true }"),
    ("Scale", "scale_param { bias_term: true axis: 1 num_axes: 1 }"),
    ("Pooling", "pooling_param { pool: AVE global_pooling: true }"),
    ("InnerProduct", "inner_product_param { num_output: 2 axis: 1 transpose: false }"),
)
_PROTOTXTS = [
    _WEIGHTED,
    _chain(
        'input: "data" input_dim: 1 input_dim: 3 input_dim: 7 input_dim: 6 ',
        ("Pooling", "pooling_param { pool: MAX kernel_size: 2 stride: 2 pad: 0 }", "data", "l0 mask"),
        ("Upsample", "upsample_param { scale: 2 }", "l0 mask"),
        ("Interp", "interp_param { zoom_factor: 2 shrink_factor: 1 pad_beg: 0 pad_end: -1 }"),
        ("Crop", "crop_param { axis: 2 offset: 1 }", "l2 data"),
        ("Eltwise", "eltwise_param { operation: SUM coeff: 1 coeff: 2 }", "l3 data"),
        ("Upsample", "upsample_param { scale_h: 2 scale_w: 3 upsample_h: 0 }"),
        ("Pooling", "pooling_param { pool: AVE kernel_h: 3 kernel_w: 2 pad: 1 stride: 2 round_mode: CEIL }"),
    ),
    _chain(
        caffe.data(2, 4, 2, 2),
        ("ShuffleChannel", "shuffle_channel_param { group: 2 }"),
        ("Slice", "slice_param { axis: 1 slice_point: 1 }", "l0", "l1 rest"),
        ("Concat", "concat_param { axis: 1 }", "l1 rest"),
        ("Permute", "permute_param { order: 0 order: 2 }"),
        ("Reshape", "reshape_param { shape { dim: 2 dim: -1 dim: 2 } axis: 0 num_axes: -1 }"),
        ("Flatten", "flatten_param { axis: 1 end_axis: -1 }"),
        ("Softmax", "softmax_param { axis: 1 }"),
        ("ArgMax", "argmax_param { top_k: 2 out_max_val: true }"),
    ),
    _chain(
        caffe.layer(
            "Data",
            "data",
            "",
            "include { phase: TEST } data_param { batch_size: 2 } "
            "transform_param { crop_size: 6 scale: 0.5 mean_value: 1 mean_value: 2 mean_value: 3 }",
            "data label",
        ),
        ("LRN", "lrn_param { local_size: 3 norm_region: WITHIN_CHANNEL }"),
        ("Normalize", "norm_param { across_spatial: false channel_shared: false }"),
        ("PReLU", "prelu_param { channel_shared: false }"),
        ("Power", "power_param { power: 2 scale: 3 shift: 1 }"),
        ("Bias", "bias_param { axis: 1 }", "l3"),
        (
            "Deconvolution",
            "param { lr_mult: 0 } convolution_param { num_output: 3 kernel_size: 2 stride: 2 bias_term: false "
            'weight_filler { type: "bilinear" } }',
        ),
        ("Dropout", "dropout_param { dropout_ratio: 0.5 }"),
        ("SoftmaxWithLoss", "loss_weight: 1", "l6 label"),
    ),
    _chain(
        'layer { name: "data" type: "ImageData" top: "data" image_data_param { source: "list.txt" new_height: 4 '
        'new_width: 4 mean_file: "mean.binaryproto" is_color: true } } ',
        ("Split", "", "data", "l0 other"),
        ("Scale", "scale_param { axis: 0 }", "l0 other"),
        ("ReLU6", "relu_param { negative_slope: 0.1 }"),
    ),
    '# netkiln.card: {"task": "classify"}\n'
    + _chain(
        'input: "data" input_shape { dim: 1 dim: 4 } '
        'layers { name: "a" type: INNER_PRODUCT bottom: "data" top: "a" blobs_lr: 1 weight_decay: 0 '
        'inner_product_param { num_output: 2 } } layers { name: "b" type: RELU bottom: "a" top: "a" engine: 2 } '
    ),
]


def prototxt():
    beside = {"mean.binaryproto": caffe.blob(np.ones((1, 3, 4, 4))), "list.txt": "a.png 0\n", "a.png": _png()}
    return [Seed(_loads("net.prototxt"), {"net.prototxt": text}, fixed=beside) for text in _PROTOTXTS]


def caffemodel():
    shapes = {"l0": [(2, 3, 1, 1), (2,)], "l1": [(1, 2, 1, 1)] * 2, "l2": [(2,), (2,), (1,)], "l3": [(2,), (2,)]}
    weights = {
        name: [np.full(shape, 0.01) for shape in each] for name, each in (shapes | {"l5": [(2, 2), (2,)]}).items()
    }
    # Its first layer's weights say how many channels the input has.
    lmdb = _chain(caffe.layer("Data", "data", "", "transform_param { crop_size: 4 }"), ("Convolution", _CONV))
    seeds = [
        Seed(_loads("net.prototxt"), {"net.caffemodel": caffe.caffemodel(saved, v1)}, fixed={"net.prototxt": text})
        for text, saved in ((_WEIGHTED, weights), (lmdb, {"l0": weights["l0"]}))
        for v1 in (False, True)
    ]
    mean = {"mean.binaryproto": caffe.blob(np.ones((1, 3, 1, 2)), legacy=True)}
    return [*seeds, Seed(_loads("net.prototxt"), mean, fixed={"net.prototxt": _PROTOTXTS[4]})]


def ini():
    sp = "SizeX=8 | SizeY=8 | NbChannels=3"
    end = {"fc": "Input=sp | Type=Fc | NbOutputs=2"}
    arithmetic = "$N=2\n$M=$(max(${N}, 1) * 2 if ${N} > 1 and not 0 else round(7 / 2, 0))\n" + n2d2.sections(
        sp="SizeX=$(2 ** 3) | SizeY=$([sp]SizeX - 8 % 3 + abs(-2)) | NbChannels=$(int(3.5))",
        base="Type=Conv | KernelSize=3 | Padding=$(3 // 2) | ActivationFunction=Rectifier",
    )
    arithmetic += "\n[a] base\nInput=sp\nNbOutputs=${M}\n[b@block.tpl]\nINPUT=a\nCOUNT=${N}\nWIDE=1\n"
    template = (
        "{% for I in range(0, COUNT) %}\n[{{SECTION_NAME}}_{{I}}] base\nInput={{INPUT}}\n"
        "{% if WIDE exists %}NbOutputs=$([{{INPUT}}]_NbOutputs + {{I}}){% else %}NbOutputs=1{% endif %}\n"
        "{% set INPUT %}{{SECTION_NAME}}_{{I}}{% endset %}\n{% endfor %}\n"
    )
    cells = n2d2.sections(
        sp=sp,
        pool="Input=sp | Type=Pool | Pooling=Max | PoolSize=2 | Stride=2 | NbOutputs=3 | Mapping.Size=1",
        bn="Input=pool | Type=BatchNorm | NbOutputs=3 | Epsilon=0.001 | ScaleFiller=UniformFiller | ScaleFiller.Max=2",
        up="Input=bn | Type=Unpool | ArgMax=pool | PoolDims=2 2 | Stride=2 | NbOutputs=3 | Mapping.Size=1",
        sum="Input=up,sp | Type=ElemWise | Operation=EuclideanSum | Weights=1 2 | Shifts=0 1 | NbOutputs=3",
        mix="Input=sum | Type=Pool | Pooling=Average | PoolSize=3 | NbOutputs=2 | Mapping.SizeY=2 | Mapping.StrideY=1",
        soft="Input=mix | Type=Softmax | GroupSize=1 | NbOutputs=2",
    )
    resizing = n2d2.sections(
        sp=sp,
        wide="Input=sp | Type=Deconv | KernelWidth=2 | KernelHeight=3 | StrideX=2 | Dilation=1 | NbOutputs=3 | "
        "Mapping.NbGroups=3 | NoBias=1 | WeightsExportFormat=HWCO | ActivationFunction=Saturation",
        pad="Input=wide | Type=Padding | TopPadding=1 | LeftPadding=0 | BottomPadding=1 | RightPadding=2 | NbOutputs=3",
        to="Input=pad | Type=Resize | Mode=BilinearTF | AlignCorners=0 | OutputWidth=4 | OutputHeight=4 | NbOutputs=3",
        lrn="Input=to | Type=LRN | N=3 | Alpha=0.1 | NbOutputs=3",
        drop="Input=lrn | Type=Dropout | Dropout=0.5 | NbOutputs=3",
    )
    steps = [
        "Type=Rescale | Width=10 | Height=10 | KeepAspectRatio=1 | ResizeToFit=1",
        "Type=PadCrop | Width=10 | Height=10 | BorderType=ConstantBorder | BorderValue=3",
        "Type=SliceExtraction | Width=8 | Height=8 | OffsetX=1 | OffsetY=1 | ApplyTo=NoLearn",
        "Type=RangeAffine | FirstOperator=Minus | FirstValue=1 2 3 | SecondOperator=Divides | SecondValue=2",
        "Type=ColorSpace | ColorSpace=RGB",
        "Type=Normalize | NormMin=0 | NormMax=1 | PerChannel=1",
    ]
    photos = n2d2.sections(
        database="Type=DIR_Database | DataPath=photos | Depth=1 | LabelDepth=1 | Learn=0.5",
        sp=sp,
        **{f"sp.Transformation-{index}": step for index, step in enumerate(steps)},
        **end,
        **{"fc.Target": "LabelsMapping=map.txt"},
    )
    small = "\n".join(line.strip() for line in n2d2.SMALL_NETWORK.splitlines())
    images = {"photos/a/1.png": _png(), "photos/b/1.png": _png()}
    stored = {"weights/fc_weights.syntxt": "1 2 3\n4 5 6\n", "weights/fc_biases.syntxt": "0.5\n-1e-3\n"}
    read = _loads("net.ini")
    return [
        *(Seed(read, {"net.ini": text + "\n"}) for text in (small, cells, resizing)),
        *[Seed(read, {"net.ini": arithmetic, "block.tpl": template})] * 2,
        Seed(read, {"net.ini": photos, "map.txt": "/a 0\ndefault 1\n"}, ("net.ini",) * 4 + ("map.txt",), images),
        Seed(read, {"net.ini": n2d2.sections(sp="SizeX=1 | SizeY=3", **end), **stored}),
    ]


def _png(mode="RGB", color=0):
    Image.new(mode, (8, 6), color).save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def labels():
    images = {"set/images/a.png": _png(), "set/images/b c.png": _png()}
    masks = {"set/masks/a.png": _png("L", 1), "set/masks/b c.png": _png(color=(9, 8, 7))}
    rows = {
        "set/labels/a.txt": "0 0.5 0.5 0.25 0.25\n1 0.1 0.1 0.9 0.1 0.5 0.8\n",
        "set/labels/b c.txt": "1 0.5 0.5 1 1\n",
    }
    listed = "images/a.png\nimages/b c.png\n"
    corners = "".join(f"<{side}>{at}</{side}>\n" for side, at in (("xmin", 1), ("ymin", 1), ("xmax", 5), ("ymax", 4)))
    xml = (
        '<?xml version="1.0"?>\n<annotation>\n<size>\n<width>8</width>\n<height>6</height>\n</size>\n<object>\n'
        f"<name>cat</name>\n<difficult>0</difficult>\n<bndbox>\n{corners}</bndbox>\n</object>\n</annotation>\n"
    )
    coco = {
        "images": [{"id": 1, "file_name": "a.png", "width": 8, "height": 6}, {"id": 2, "file_name": "b c.png"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 3, "bbox": [1, 1, 4, 3], "area": 9.5, "iscrowd": 0}],
        "categories": [{"id": 3, "name": "cat"}, {"id": 5, "name": "dog"}],
    }
    layouts = [
        ("set", rows),
        ("set", rows | {"set/classes.txt": "0 cat\n1 dog\n", "set/train.txt": listed}),
        ("set", rows | {"set/data.yaml": "train: [images]\nval: all.txt\nnc: 2\nnames:\n  0: cat\n  1: dog\n"}),
        ("set", rows | {"set/data.yaml": "path: set\ntrain: images\nnc: 2\n"}),
        ("set", rows | {"set/o.data": "classes = 2\ntrain = all.txt\nnames = o.names\n", "set/o.names": "cat\ndog\n"}),
        ("set/all.txt", rows | {"set/all.txt": listed}),
        *[("set", {"set/Annotations/a.xml": xml, "set/ImageSets/Main/train.txt": "a\n"})] * 2,
        *[("set", {"set/annotations/instances_val.json": json.dumps(coco).replace(", ", ",\n")})] * 3,
        ("set/val.txt", {"set/val.txt": "images/a.png 0\nimages/b c.png 1\n", "set/labels.txt": "cat\ndog\n"}),
    ]
    seeds = [Seed(_audits(name), files, fixed=images | {"set/all.txt": listed}) for name, files in layouts]
    for name, text in (("class_dict.csv", "name,r,g,b\nsky,1,1,1\nroad,9,8,7\n"), ("classes.txt", "sky\nroad\nvoid\n")):
        files = {"set/train.txt": "images/a.png masks/a.png\nimages/b c.png masks/b c.png\n", f"set/{name}": text}
        seeds.append(Seed(_audits("set"), files, fixed=images | masks))
    return seeds


def card():
    builder = GraphBuilder("net")
    model = builder.finish([builder.op("GlobalMaxPool", builder.input("x", (1, 3, 4, 4)), name="y")])
    head = {"kind": "yolo", "anchors": [[1, 2]], "scale_xy": 1.1, "parents": [-1], "side": 7}
    fields = {
        "version": 1,
        "task": "detect",
        "labels": ["a", "b"],
        "colors": [[0, 1, 2], [3, 4, 255]],
        "preprocessing": {"channels": "bgr", "mean": [1, 2, 3], "std": [2], "resize": "crop", "crop_fraction": 0.5},
        "decoding": {"layout": "darknet", "classes": 2, "heads": [head], "strides": [8], "nms": "diou"},
        "quantization": {"rescale": "shift", "weight_bits": 8, "images": 4, "kept_float": ["y"]},
    }
    as_json = json.dumps(fields).replace(", ", ",\n")
    as_yaml = (
        "task: classify\nlabels:\n  - a\n  - no\n  - 3\ncolors: [&x [0, 1, 2], *x, *x]\nscores: logits\n"
        "preprocessing:\n  <<: {channels: rgb}\n  mean: [1.5]\n  std: [255]\n  pad_value: 114\n"
    )

    def given(name):
        return lambda folder: netkiln.load(model, card=folder / name).to_proto()

    def stored(folder):
        proto = model.to_proto()
        onnx.helper.set_model_props(proto, {"netkiln.card": (folder / "card").read_bytes().decode(errors="replace")})
        return netkiln.load(proto).to_proto()

    return [
        Seed(given("card.json"), {"card.json": as_json}),
        Seed(given("card.yaml"), {"card.yaml": as_yaml}),
        Seed(given("card.yaml"), {"card.yaml": f"# In flow style\n{as_json}"}),
        Seed(stored, {"card": as_json}),
    ]


PARSERS = {make.__name__: make for make in (cfg, darknet_weights, prototxt, caffemodel, ini, labels, card)}
