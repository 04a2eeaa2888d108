"""Each way that a kernel can walk its rows: interpreted, or for real on an accelerator."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxact
import reference
from jaxact_kernels import backends, interpreter
from jaxact_kernels.backends import Backend, Job
from jaxact_kernels.gpu.plan import make_plan
from jaxact_kernels.launch import Rows
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.maths.softmax import Softmax
from jaxact_kernels.tuning import Tuning
from row_cases import CASES, bound, inputs
from support import (
    KERNEL_ROUTES,
    ON_ACCELERATOR,
    assert_close,
    assert_matches,
    in_float64,
    needs_gpu_kernels,
    normal,
    tuned,
)


@pytest.fixture(params=KERNEL_ROUTES)
def route(request):
    return request.param


# Small steps and blocks put every regime within reach of the interpreters.
SMALL = {"step_bytes": 32, "block_elements": 2**13}
REGIMES = {
    "stashed, aligned": ((2, 2560), {"blocks": 1}),
    "stashed, ragged": ((5, 2307), {"blocks": 1}),
    "read twice": ((3, 2563), {"blocks": 1, "resident": False}),
    "split": ((1, 17411), {"resident": False}),
}


@pytest.mark.parametrize("regime", REGIMES)
def test_each_regime_is_what_its_name_says(regime):
    shape, changes = REGIMES[regime]
    plan = make_plan(
        Softmax(), Rows({"x": jnp.zeros(shape)}, [-1]), Tuning(**SMALL, **changes), "9.0"
    )
    assert plan.steps > 1
    assert (plan.stash, plan.ragged, plan.parts > 1) == (
        "stashed" in regime,
        "aligned" not in regime,
        regime == "split",
    )


@pytest.mark.parametrize("name", ["softmax+options", "label_loss"])
@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize("route", KERNEL_ROUTES[:1])  # the TPU has its own regimes, in `tpu/`
@pytest.mark.one_in(3)
def test_regimes(api, name, regime):
    shape, changes = REGIMES[regime]
    data, arguments = inputs(name, shape)
    with tuned(**SMALL, **changes):
        assert_matches(
            bound(name, api, data),
            bound(name, reference, data),
            *arguments,
            noise=24,
            options_cancel=name == "softmax+options",
        )


@pytest.mark.parametrize(
    "name",
    [n for n in CASES if n not in ("softmax", "softmax+options", "label_loss", "log_softmax")],
)
@pytest.mark.one_in(5)
def test_every_program_carries_its_state_across_tiles(api, name):
    data, (x, *others) = inputs(name, (2, 2307))
    # Rising, so that the maximum moves at every step; and with whole tiles masked.
    x, data = jnp.sort(x), data._replace(where=data.where.at[0, :1100].set(False))
    with tuned(**SMALL, blocks=4, resident=False):
        assert_matches(bound(name, api, data), bound(name, reference, data), x, *others, noise=32)


@pytest.mark.parametrize("width", [1, 10, 128, 129, 1000, 50257, 262144])
@pytest.mark.one_in(3)
def test_widths(api, width):
    x = normal(0, (1 if width > 10**5 else 3, width), "bfloat16")
    assert_close(api.softmax(x), in_float64(reference.softmax, x))


def test_many_rows(api):
    x = normal(0, (37, 5))
    with tuned(block_elements=1024):
        assert_close(jax.jit(lambda x: api.log_softmax(x))(x), in_float64(reference.log_softmax, x))


def test_special_values_in_any_tile(api):
    x = np.full((6, 2307), -30, "float32")
    x[0], x[1, :-1] = -np.inf, -np.inf
    x[2, 700], x[3, 1500], x[4, 5], x[5, [3, 2000]] = np.nan, np.inf, 0, 0
    expected = [-np.inf, -30, np.nan, np.inf, 2306 * np.exp(-30), np.log(2)]
    with tuned(**SMALL, blocks=1):
        assert_close(jax.jit(lambda x: api.logsumexp(x, -1))(x), expected, ulps=32)


@pytest.mark.skipif(not ON_ACCELERATOR, reason="needs an accelerator")
@pytest.mark.parametrize("shape", [(1500, 32768), (1500, 50257), (1100, 131072)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_full_chip_gives_the_same_answer_every_time(shape, dtype):
    x = 3 * jax.random.normal(jax.random.key(0), shape, dtype)
    softmax = functools.partial(jaxact.softmax, implementation="pallas")
    first = softmax(x)
    assert_close(first[-8:], in_float64(reference.softmax, x[-8:]), ulps=48)
    assert all(jnp.array_equal(softmax(x), first) for _ in range(10))


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU with 20 GB")
def test_offsets_past_two_to_the_31():
    rows, width = 43000, 50257
    pattern = normal(0, (7, width), "bfloat16")
    x = jax.jit(lambda p: p[jnp.arange(rows) % 7])(pattern)
    last = (np.arange(rows) % 7)[-7:]
    assert x.size > 2**31
    for name in ("softmax", "logsumexp"):
        found = getattr(jaxact, name)(x, -1, implementation="pallas")[-7:]
        assert_close(
            found, in_float64(lambda x, name=name: getattr(reference, name)(x, -1), pattern[last])
        )


@pytest.mark.slow
def test_a_failure_in_the_interpreter_is_raised_and_survived():
    job, operands = Job(Backend.TPU, Softmax(), (-1,), Tuning()), {"x": np.zeros(4, "float32")}
    with pytest.raises(RuntimeError, match="NotImplementedError"):
        interpreter.run(job._replace(program=RowProgram()), operands)
    assert_close(interpreter.run(job, operands)["y"], [0.25] * 4)


@pytest.mark.parametrize(
    "backend", [pytest.param(Backend.GPU, marks=needs_gpu_kernels), Backend.TPU]
)
def test_the_interpreters_look_for_races(backend):
    job = Job(backend, Softmax(), (-1,), Tuning())
    traced = jax.make_jaxpr(lambda x: backends.run(job, {"x": x}, interpret=True))(
        jnp.zeros((2, 256))
    )
    assert "detect_races=True" in str(traced)
