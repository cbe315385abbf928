import numpy as np
import pytest

import netkiln
from netkiln.passes.dequantize import dequantized

from support.cell_detectors import cell_detector
from support.onnx_text import operators, run_onnx, weights


@pytest.mark.filterwarnings("ignore::netkiln.NetkilnWarning")
@pytest.mark.parametrize("family", ["yolox", "yolov8"])
def test_outputs_whose_columns_have_scales_of_their_own_keep_their_true_size(family):
    model, images = cell_detector(family, ("cat", "dog")), [weights(1, 3, 64, 64, seed=n, low=0) for n in range(4)]
    floats = dequantized(netkiln.quantize(model, "int8", images, verify=False))
    assert "DequantizeLinear" not in operators(floats)
    (actual,), (expected,) = (run_onnx(each.to_proto(), images[0]) for each in (floats, model))
    cells = 1 if family == "yolox" else 2
    assert (np.abs(actual - expected).mean(cells) < 0.05 * expected.std(cells)).all()
