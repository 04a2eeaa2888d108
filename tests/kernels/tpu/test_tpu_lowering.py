"""The TPU kernels lower for every generation, and their blocks fit its VMEM."""

import pytest
from offline_tpu import VMEM_MIB, checked_calls

from row_cases import CASES


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("shape", [(1001, 3001), (1001, 50257)])
@pytest.mark.one_in(5)
def test_every_program_on_the_smallest_vmem(name, shape):
    checked_calls(name, shape, "float32", "TPU v4")


@pytest.mark.parametrize("chip", VMEM_MIB)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 1), "float32"),
        ((100001, 10), "float16"),
        ((4096, 16384), "float32"),
        ((77, 50257), "bfloat16"),
        ((4096, 262144), "bfloat16"),
    ],
)
@pytest.mark.parametrize("name", ["softmax", "label_loss+options"])
@pytest.mark.one_in(7)
def test_every_generation(name, shape, dtype, chip):
    checked_calls(name, shape, dtype, chip)
