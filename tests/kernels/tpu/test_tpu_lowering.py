"""The TPU kernels lower for every generation, and their blocks fit its VMEM."""

import math
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.extend.core import Literal, jaxprs_in_params
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, use_abstract_mesh

from row_cases import CASES, shaped_step

VMEM_MIB = {"TPU v4": 16, "TPU v5 lite": 128, "TPU v5p": 64, "TPU v6 lite": 128, "TPU7x": 64}


def lowered_calls(name, shape, dtype, chip):
    """Lowers value and gradient, and returns the `pallas_call` equations."""
    equations, real = [], pl.pallas_call

    def spy(*args, **kwargs):
        def call(*operands):
            equations.extend(jax.make_jaxpr(real(*args, **kwargs))(*operands).eqns)
            return real(*args, **kwargs)(*operands)

        return call

    step, specs = shaped_step(name, shape, dtype)
    mesh = AbstractMesh(
        (1,), ("x",), (AxisType.Explicit,), abstract_device=AbstractDevice(chip, 1, "tpu")
    )
    with use_abstract_mesh(mesh), mock.patch.object(pl, "pallas_call", spy):
        exported = jax.export.export(jax.jit(step), platforms=["tpu"])(*specs)
    assert "tpu_custom_call" in exported.mlir_module()
    return [e for e in all_equations(equations) if e.primitive.name == "pallas_call"]


def all_equations(equations):
    for equation in equations:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from all_equations(inner.eqns)


def padded_bytes(aval):
    """VMEM holds whole tiles of 8 sublanes of 32 bits by 128 lanes."""
    *_, rows, columns = 1, 1, *aval.shape
    itemsize = 4 if aval.dtype == bool else aval.dtype.itemsize
    return math.ceil(rows * itemsize / 32) * 32 * math.ceil(columns / 128) * 128


def peak_temporaries(jaxpr):
    """The most bytes alive at once if every value of the kernel, in order, were held in VMEM."""
    last_use = {
        v: i for i, e in enumerate(jaxpr.eqns) for v in e.invars if not isinstance(v, Literal)
    }
    alive, peak = {}, 0
    for i, equation in enumerate(jaxpr.eqns):
        alive |= {v: padded_bytes(v.aval) for v in equation.outvars}
        inner = sum(map(peak_temporaries, jaxprs_in_params(equation.params)))
        peak = max(peak, sum(alive.values()) + inner)
        alive = {v: size for v, size in alive.items() if last_use.get(v, i) > i}
    return peak


def check(name, shape, dtype, chip):
    calls = lowered_calls(name, shape, dtype, chip)
    assert calls
    for call in calls:
        kernel = call.params["jaxpr"]
        double_buffered = 2 * sum(padded_bytes(ref.aval) for ref in kernel.invars)
        limit = call.params["compiler_params"].vmem_limit_bytes
        assert double_buffered + peak_temporaries(kernel) <= limit < VMEM_MIB[chip] << 20
        assert all(v.aval.dtype != jnp.float16 for v in call.invars)
    return calls


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("shape", [(1001, 3001), (1001, 50257)])
def test_every_program_on_the_smallest_vmem(name, shape):
    check(name, shape, "float32", "TPU v4")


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
def test_every_generation(name, shape, dtype, chip):
    check(name, shape, dtype, chip)


@pytest.mark.parametrize(("width", "launches"), [(32768, 2), (262144, 4)])
def test_rows_that_fit_are_read_once_and_none_is_padded(width, launches):
    calls = check("softmax", (4096, width + 1), "bfloat16", "TPU v5 lite")
    assert len(calls) == launches
    assert {v.aval.shape[-1] for call in calls for v in call.invars} <= {1, width + 1}
