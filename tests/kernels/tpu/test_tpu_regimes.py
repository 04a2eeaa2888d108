"""Each way that the TPU kernel can walk its rows: interpreted, or for real on a TPU."""

import jax
import jax.numpy as jnp
import pytest

import reference
from jaxact_kernels.launch import Rows
from jaxact_kernels.maths.softmax import LogSoftmax, Softmax
from jaxact_kernels.maths.statistics import Statistics
from jaxact_kernels.tpu.kernel import INTERPRETED_VMEM
from jaxact_kernels.tpu.plan import make_plan
from jaxact_kernels.tuning import tuning
from row_cases import bound, inputs
from support import assert_close, assert_matches, in_float64, normal, tuned, uniform

SMALL = 2**13  # elements at a time: 8 rows of 1024 columns


@pytest.fixture
def route():
    return "pallas" if jax.default_backend() == "tpu" else "interpret_tpu"


def planned(program, **operands):
    """The rows and columns of a block, and the columns of a chunk."""
    plan = make_plan(program, Rows(operands, [-1]), tuning.get(), INTERPRETED_VMEM)
    return plan.block_rows, plan.block_width, plan.chunk_width


def check(api, name, data, arguments):
    assert_matches(bound(name, api, data), bound(name, reference, data), *arguments, noise=24)


def test_a_loop_over_chunks_with_a_ragged_last_block_of_rows(api):
    data, (x,) = inputs("softmax", (11, 2048))
    with tuned(block_elements=SMALL):
        assert planned(Softmax(), x=x) == (8, 2048, 1024)
        check(api, "softmax", data, [x])


@pytest.mark.slow
def test_a_ragged_last_chunk_with_values_per_row_in_and_out(api):
    data, (x, *options) = inputs("log_softmax+options", (35, 601))
    # Rising, so that the maximum moves at every chunk; and with a whole chunk masked.
    x, data = jnp.sort(x), data._replace(where=data.where.at[0, :300].set(False))
    with tuned(block_elements=SMALL):
        assert planned(LogSoftmax(), x=x, where=data.where) == (32, 601, 256)
        check(api, "log_softmax+options", data, [x, *options])


@pytest.mark.parametrize(
    ("shape", "elements", "plan"),
    [
        pytest.param((11, 2307), SMALL, (8, 896, 896), id="ragged tiles of columns"),
        pytest.param((301, 5), 2**15, (152, 5, 5), id="more rows in a block than lanes"),
    ],
)
def test_each_row_meets_its_own_label(api, shape, elements, plan):
    data, (x,) = inputs("label_loss", shape)
    with tuned(block_elements=elements):
        assert planned(Statistics(), x=x) == plan
        check(api, "label_loss", data, [x])


@pytest.mark.parametrize(
    ("shape", "block"),
    [
        pytest.param((17, 30001), (8, 30001), id="resident in part of the mask's tile"),
        pytest.param((3, 70001), (3, 14080), id="too long to be resident"),
    ],
)
def test_rows_that_fill_vmem(api, shape, block):
    x, where = normal(0, shape), uniform(1, shape) > 0.3
    assert planned(Softmax(), x=x, where=where)[:2] == block
    expected = in_float64(lambda x, where: reference.softmax(x, where=where), x, where)
    assert_close(api.softmax(x, where=where), expected, ulps=48)


@pytest.mark.parametrize(
    ("mask_shape", "groups"), [((2, 1, 1100), (2, 9)), ((1, 9, 1100), (2, 9)), ((2, 9, 1), (18,))]
)
@pytest.mark.one_in(3)
def test_broadcast_masks_and_groups_of_rows(api, mask_shape, groups):
    x, where = normal(0, (2, 9, 1100)), uniform(1, mask_shape) > 0.3
    t = uniform(2, (2, 9, 1), low=0.7, high=2.0)
    assert Rows({"x": x, "where": where}, [-1]).groups == groups

    def log_softmax(library):
        return lambda x, where, t: library.log_softmax(x, where=where, temperature=t)

    with tuned(block_elements=SMALL):
        assert planned(LogSoftmax(), x=x, where=where)[2] < 1100
        found = jax.jit(log_softmax(api))(x, where, t)
    assert_close(found, in_float64(log_softmax(reference), x, where, t), ulps=48)
