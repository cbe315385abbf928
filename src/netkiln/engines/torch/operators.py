"""One short function per operator, in one table. Each reads its node once, and gives the function that runs it."""

import torch

from netkiln.engines.torch import arithmetic, movement, windows
from netkiln.engines.torch.arithmetic import Operator
from netkiln.ops import RESHAPES

OPERATORS: dict[str, Operator] = {
    **arithmetic.FUNCTIONS,
    **arithmetic.OPERATIONS,
    **dict.fromkeys(arithmetic.REDUCTIONS, arithmetic.reduction),
    **dict.fromkeys(RESHAPES, movement.reshape),
    **dict.fromkeys(("ArgMax", "ArgMin"), arithmetic.argmax),
    **dict.fromkeys(("Cast", "CastLike"), movement.cast),
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization"), arithmetic.group_norm),
    **dict.fromkeys(("LogSoftmax", "Softmax"), arithmetic.softmax),
    "AveragePool": windows.average_pool,
    "BatchNormalization": arithmetic.batch_norm,
    "Concat": movement.concat,
    "Conv": windows.conv,
    "ConvTranspose": windows.conv_transposed,
    "DepthToSpace": movement.depth_to_space,
    "DequantizeLinear": movement.dequantize,
    "Dropout": movement.dropout,
    "Expand": movement.expand,
    "Gather": movement.gather,
    "Gemm": arithmetic.gemm,
    "LayerNormalization": arithmetic.layer_norm,
    "LpNormalization": arithmetic.lp_norm,
    "LRN": arithmetic.lrn,
    "MatMul": lambda layer: torch.matmul,
    "MaxPool": windows.max_pool,
    "MaxUnpool": windows.max_unpool,
    "Pad": movement.pad,
    "QuantizeLinear": movement.quantize,
    "Resize": windows.resize,
    "Slice": movement.slice_,
    "SpaceToDepth": movement.space_to_depth,
    "Split": movement.split,
    "Tile": movement.tile,
    "Transpose": movement.transpose,
}
