"""One short function per operator, in one table. Each reads its node once, and gives the function that runs it."""

import torch

from netkiln.engines.torch import arithmetic, movement, normalisation, quantization, windows
from netkiln.engines.torch.arithmetic import Operator
from netkiln.engines.torch.resize import resize
from netkiln.ops import RESHAPES

OPERATORS: dict[str, Operator] = {
    **arithmetic.FUNCTIONS,
    **arithmetic.OPERATIONS,
    **dict.fromkeys(arithmetic.REDUCTIONS, arithmetic.reduction),
    **dict.fromkeys(RESHAPES, movement.reshape),
    **dict.fromkeys(("ArgMax", "ArgMin"), arithmetic.argmax),
    **dict.fromkeys(("Cast", "CastLike"), movement.cast),
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization"), normalisation.group_norm),
    **dict.fromkeys(("LogSoftmax", "Softmax"), normalisation.softmax),
    "AveragePool": windows.average_pool,
    "BatchNormalization": normalisation.batch_norm,
    "Concat": movement.concat,
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transposed,
    "DepthToSpace": movement.depth_to_space,
    "DequantizeLinear": quantization.dequantize,
    "Dropout": movement.dropout,
    "Expand": movement.expand,
    "Gather": movement.gather,
    "Gemm": arithmetic.gemm,
    "LayerNormalization": normalisation.layer_norm,
    "LpNormalization": normalisation.lp_norm,
    "LRN": normalisation.lrn,
    "MatMul": lambda layer: torch.matmul,
    "MaxPool": windows.max_pool,
    "MaxUnpool": windows.max_unpool,
    "Pad": movement.pad,
    "QuantizeLinear": quantization.quantize,
    "Resize": resize,
    "Slice": movement.slice_,
    "SpaceToDepth": movement.space_to_depth,
    "Split": movement.split,
    "Tile": movement.tile,
    "Transpose": movement.transpose,
}
