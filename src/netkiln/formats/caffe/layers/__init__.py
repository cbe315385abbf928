"""One function for each type of layer. It adds nodes to the graph and returns the value of each top."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from netkiln.formats.caffe.layer import Layer
from netkiln.formats.caffe.layers import detection, elementwise, linear, normalization, pooling, shapes

CONVOLUTIONS = ("Convolution", "ConvolutionDepthwise", "DepthwiseConvolution", "Deconvolution")
WITH_BLOBS = (*CONVOLUTIONS, "BatchNorm", "Bias", "BN", "InnerProduct", "Normalize", "PReLU", "Scale")

LAYERS: dict[str, Callable[[Layer], ir.Value | Sequence[ir.Value]]] = {
    "AbsVal": elementwise.plain("Abs"),
    "ArgMax": shapes.arg_max,
    "BatchNorm": normalization.batch_norm,
    "Bias": normalization.bias,
    "BN": normalization.segnet_bn,
    "BNLL": elementwise.plain("Softplus"),
    "Concat": shapes.concat,
    "Convolution": linear.convolution,
    "ConvolutionDepthwise": linear.convolution,
    "Crop": shapes.crop,
    "Deconvolution": linear.deconvolution,
    "DepthwiseConvolution": linear.convolution,
    "DetectionOutput": detection.detection_output,
    "Dropout": elementwise.dropout,
    "Eltwise": elementwise.eltwise,
    "ELU": elementwise.elu,
    "Flatten": shapes.flatten,
    "InnerProduct": linear.inner_product,
    "Interp": pooling.interp,
    "LRN": normalization.lrn,
    "Normalize": normalization.normalize,
    "Permute": shapes.permute,
    "Pooling": pooling.pooling,
    "Power": elementwise.power,
    "PReLU": elementwise.prelu,
    "PriorBox": detection.prior_box,
    "ReLU": elementwise.relu,
    "ReLU6": elementwise.relu6,
    "Reshape": shapes.reshape,
    "Scale": normalization.scale,
    "ShuffleChannel": shapes.shuffle_channel,
    "Sigmoid": elementwise.plain("Sigmoid"),
    "Slice": shapes.slice_,
    "Softmax": elementwise.softmax,
    "Split": shapes.split,
    "TanH": elementwise.plain("Tanh"),
    "Upsample": pooling.upsample,
}
