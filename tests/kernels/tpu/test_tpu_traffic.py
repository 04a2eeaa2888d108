"""The bytes that the TPU kernels move, counted from their block specifications."""

import jax.numpy as jnp
import pytest
from offline_tpu import checked_calls, moved_bytes

ROWS = 4096
# The least that each launch of value and gradient can move, in multiples of the logits' size.
LEAST = {"logsumexp": [1, 2], "softmax": [2, 3], "label_loss": [1, 2]}


def traffic(name, width, dtype, chip):
    size = ROWS * width * jnp.dtype(dtype).itemsize
    return [moved_bytes(call) / size for call in checked_calls(name, (ROWS, width), dtype, chip)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("width", [1024, 8193, 50257, 262144])
@pytest.mark.parametrize("name", LEAST)
@pytest.mark.one_in(3)
def test_within_a_tenth_of_the_least(name, width, dtype):
    for found, least in zip(traffic(name, width, dtype, "TPU v5 lite"), LEAST[name], strict=True):
        assert least <= found <= 1.1 * least


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("chip", ["TPU v5 lite", "TPU v6 lite"])
def test_softmax_moves_nothing_but_its_long_rows(chip, dtype):
    assert traffic("softmax", 262144, dtype, chip) == LEAST["softmax"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_long_masked_rows_are_read_once(dtype):
    calls = checked_calls("log_softmax+options", (ROWS, 262144), dtype, "TPU v5 lite")
    names = [call.params["name"] for call in calls]
    assert names.count("jaxact_LogSoftmax") == names.count("jaxact_LogSoftmaxGradient") == 1


@pytest.mark.parametrize(("chip", "launches"), [("TPU v5 lite", 2), ("TPU v4", 4)])
def test_rows_are_read_twice_only_if_they_do_not_fit_and_none_is_padded(chip, launches):
    calls = checked_calls("softmax", (ROWS, 131073), "bfloat16", chip)
    assert len(calls) == launches
    arrays = [v.aval for call in calls for v in call.invars if v.aval.dtype == jnp.bfloat16]
    assert {array.shape for array in arrays} == {(ROWS, 131073)}
