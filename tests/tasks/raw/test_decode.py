import numpy as np
import pytest

from netkiln.errors import UsageError

from support.heads import predict


@pytest.mark.parametrize("field", ["classes", "probabilities", "mask", "boxes"])
def test_raw_outputs_do_not_pass_for_an_empty_answer(field):
    output = np.float32([[1, 3, -2]])
    answer = predict(output, task=None)
    np.testing.assert_array_equal(answer.outputs[0], output)
    with pytest.raises(UsageError, match=r"what its task is, (?s:.*)classify") as raised:
        getattr(answer, field)
    assert raised.value.details
