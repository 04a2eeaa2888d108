"""The CPU row kernel, as a JAX function of whole arrays in any layout."""

import math
import os
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxact_kernels.cpu import compiler, panel
from jaxact_kernels.cpu.handler import Schedule
from jaxact_kernels.cpu.panel import Buffer
from jaxact_kernels.cpu.plan import Grid, Tasks, make_grid, make_plan
from jaxact_kernels.cpu.processor import host
from jaxact_kernels.cpu.steps import Input, steps_of
from jaxact_kernels.maths.online import merge_parts
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.precision import widen, working_dtype
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.tuning import Tuning

# Graph nodes are compared by identity, so two threads must not each make their own.
_one_at_a_time = threading.Lock()


def run(program: RowProgram, operands: Tile, axes: Sequence[int], tuning: Tuning) -> Tile:
    """The outputs of `program`. Rows in parts take one call to reduce, and one to emit."""

    def call(operands: Tile, reduce: bool) -> tuple[Tile, bool]:
        prepared = prepare(program, operands, axes, tuning, reduce)
        with _one_at_a_time:
            kernel = compiler.load(prepared.description)
        function = jax.ffi.ffi_call(kernel.name, list(prepared.outputs.values()))
        arguments = [operands[each.name] for each in prepared.description.inputs]
        results = function(*arguments, plan=prepared.plan(kernel))
        return dict(zip(prepared.outputs, results, strict=True)), prepared.tasks.parts == 1

    outputs, whole = call(operands, reduce=program.reduces)
    if whole or not program.reduces:
        return outputs
    row = {name: widen(value)[None] for name, value in operands.items()}
    values = program.finish(row, merge_parts(program, row, outputs, axis=0))
    values = {name: value[0] for name, value in values.items()}
    return values | (call(operands | values, reduce=False)[0] if program.class_outputs() else {})


class KernelCall(NamedTuple):
    """One call of a kernel. A state has a leading axis, for the parts of the rows."""

    description: compiler.Description
    grid: Grid
    tasks: Tasks
    most_threads: int
    outputs: dict[str, jax.ShapeDtypeStruct]

    def plan(self, kernel: compiler.Kernel) -> np.ndarray:
        """The call's attribute."""
        parameters = panel.parameters(self.grid, self.description.walk, self.tasks)

        def least_bytes(per_row: bool) -> int:
            names = (
                n for n in self.outputs if (n in self.description.steps.row_results) == per_row
            )
            return min(
                (self.outputs[n].size * self.outputs[n].dtype.itemsize for n in names), default=0
            )

        schedule = Schedule(
            tasks=self.tasks.total,
            most_threads=self.most_threads,
            scratch_bytes=kernel.scratch.total(parameters),
            row_output_bytes=least_bytes(per_row=True),
            class_output_bytes=least_bytes(per_row=False),
        )
        return np.concatenate([np.frombuffer(schedule, np.int64), parameters])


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
    with _one_at_a_time:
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
    return KernelCall(description, grid, tasks, most_threads, types)
