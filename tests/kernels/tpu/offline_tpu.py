"""Lowers the kernels for a TPU that is not there, and counts their bytes."""

import functools
import math
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.extend.core import Literal, jaxprs_in_params
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, use_abstract_mesh

from row_cases import shaped_step

VMEM_MIB = {"TPU v4": 16, "TPU v5 lite": 128, "TPU v5p": 64, "TPU v6 lite": 128, "TPU7x": 64}


@functools.cache
def lowered_calls(name, shape, dtype, chip):
    """Lowers value and gradient, and returns the `pallas_call` equations."""
    equations, real = [], pl.pallas_call

    def spy(*args, **kwargs):
        def call(*operands):
            launch = jax.jit(real(*args, **kwargs))  # so that the kernel is traced only once
            equations.extend(launch.trace(*operands).jaxpr.eqns)
            return launch(*operands)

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


def checked_calls(name, shape, dtype, chip):
    """The `pallas_call` equations of value and gradient, each of which fits the chip."""
    calls = lowered_calls(name, shape, dtype, chip)
    assert calls
    for call in calls:
        kernel = call.params["jaxpr"]
        double_buffered = 2 * sum(padded_bytes(ref.aval) for ref in kernel.invars)
        limit = call.params["compiler_params"].vmem_limit_bytes
        assert double_buffered + peak_temporaries(kernel) <= limit < VMEM_MIB[chip] << 20
        assert all(v.aval.dtype != jnp.float16 for v in call.invars)
    return calls


def moved_bytes(call):
    """An upper bound: every grid step is charged for all its blocks, with their padding."""
    mapping = call.params["grid_mapping"]
    blocks = sum(padded_bytes(block.block_aval) for block in mapping.block_mappings)
    return math.prod(mapping.grid) * blocks
