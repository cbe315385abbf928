"""Reading an image at computed places."""

from torch.nn import functional

from netkiln.engines.torch.layer import CannotRun, Function, Layer

_MODES = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}


def grid_sample(layer: Layer) -> Function:
    if len(layer.shape) != 4:
        raise CannotRun("it must have two spatial axes")
    mode, padding = _MODES[layer.get("mode", "linear")], layer.get("padding_mode", "zeros")
    aligned = bool(layer.get("align_corners"))
    return lambda x, grid: functional.grid_sample(x, grid.to(x.dtype), mode, padding, aligned)


def affine_grid(layer: Layer) -> Function:
    size, aligned = layer.constant(1)[1:], bool(layer.get("align_corners"))
    return lambda theta, _: functional.affine_grid(theta, [len(theta), *size], aligned)
