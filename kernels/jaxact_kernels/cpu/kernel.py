"""The CPU row kernel, as a JAX function of whole arrays in any layout."""

import math
import os
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxact_kernels.cpu import compiler, panel
from jaxact_kernels.cpu.call import KernelCall, one_at_a_time, run_calls
from jaxact_kernels.cpu.panel import Buffer
from jaxact_kernels.cpu.plan import make_grid, make_plan
from jaxact_kernels.cpu.processor import host
from jaxact_kernels.cpu.steps import Input, steps_of
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.precision import working_dtype
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.tuning import Tuning


def run(program: RowProgram, operands: Tile, axes: Sequence[int], tuning: Tuning) -> Tile:
    """The outputs of `program`."""
    return run_calls(
        program, operands, lambda operands, reduce: prepare(program, operands, axes, tuning, reduce)
    )


def prepare(
    program: RowProgram,
    operands: Mapping[str, Array | np.ndarray],
    axes: Sequence[int],
    tuning: Tuning,
    reduce: bool,
) -> KernelCall:
    processor = tuning.processor or host()
    operands = dict(sorted(operands.items()))
    shape = jnp.broadcast_shapes(*(value.shape for value in operands.values()))
    grid = make_grid({name: value.shape for name, value in operands.items()}, axes)
    itemsize = max(working_dtype(value.dtype).itemsize for value in operands.values())
    walk, tasks = make_plan(grid, processor.vector_bytes // itemsize, os.cpu_count() or 1, tuning)
    whole = tasks.parts == 1

    inputs = tuple(Buffer(name, value.dtype, grid.varies[name]) for name, value in operands.items())
    kinds = tuple(
        Input(each.name, each.dtype, any(each.varies[axis] for axis in walk.class_axes))
        for each in inputs
    )
    with one_at_a_time:
        steps = steps_of(program, kinds, reduce, whole)

    row_shape = [1 if axis in axes else shape[axis] for axis in range(-len(shape), 0)]
    row_shape = row_shape if whole else [tasks.parts, *row_shape]
    types = {n: jax.ShapeDtypeStruct(row_shape, v.dtype) for n, v in steps.row_results.items()}
    if not steps.passes[-1].reductions:
        dtypes = program.class_dtypes(operands).items()
        types |= {name: jax.ShapeDtypeStruct(shape, dtype) for name, dtype in dtypes}
    outputs = tuple(
        Buffer(
            name, each.dtype, tuple(name not in steps.row_results or not c for c in grid.is_class)
        )
        for name, each in types.items()
    )
    title = type(program).__name__
    description = compiler.Description(title, steps, walk, inputs, outputs, processor)
    most_threads = min(tasks.total, math.prod(shape) // tuning.thread_elements)
    parameters = panel.parameters(grid, walk, tasks)
    return KernelCall(description, parameters, tasks.total, most_threads, types, whole)
