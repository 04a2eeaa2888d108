"""The CPU kernel for rows that are segments, as a JAX function. `xla.segments` has the layout."""

import math
import os
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxact_kernels.cpu import compiler
from jaxact_kernels.cpu.call import KernelCall, one_at_a_time, run_calls
from jaxact_kernels.cpu.panel import Buffer
from jaxact_kernels.cpu.processor import host
from jaxact_kernels.cpu.segment_tasks import SegmentSizes, SegmentWalk
from jaxact_kernels.cpu.steps import Input, steps_of
from jaxact_kernels.maths.operands import CLASS_OPERANDS, Tile, main_operand
from jaxact_kernels.maths.precision import working_dtype
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.tuning import Tuning

# A part has a state for every segment, which must be small beside the entries that it reads.
_LEAST_ENTRIES_PER_SEGMENT = 128
# Where few gathers fill a vector, several vectors at once hide the exponential's latency.
_UNROLLED_LANES = 32


def run(program: RowProgram, operands: Tile, axis: int, count: int, tuning: Tuning) -> Tile:
    """The outputs of `program` for `count` segments along `axis`."""
    batch = jnp.broadcast_shapes(*(value.shape[:axis] for value in operands.values()))
    entries, *heads = operands[main_operand(operands)].shape[axis:]

    def in_full(name: str, value: Array) -> Array:
        size = entries if name in CLASS_OPERANDS else count
        own = value.shape[axis:] if name == "segment" else (size, *heads)
        return jnp.broadcast_to(value, (*batch, *own))

    return run_calls(
        program,
        {name: in_full(name, value) for name, value in operands.items()},
        lambda operands, reduce: prepare(program, operands, axis, count, tuning, reduce),
    )


def prepare(
    program: RowProgram,
    operands: Mapping[str, Array | np.ndarray],
    axis: int,
    count: int,
    tuning: Tuning,
    reduce: bool,
) -> KernelCall:
    """The call for operands that are not broadcast, but for "segment" along the heads."""
    processor, operands = tuning.processor or host(), dict(sorted(operands.items()))
    main = operands[main_operand(operands)]
    batch, (entries, *heads) = main.shape[:axis], main.shape[axis:]
    kinds = tuple(
        Input(name, value.dtype, name in CLASS_OPERANDS) for name, value in operands.items()
    )
    arrays, threads = (
        math.prod(batch),
        min(os.cpu_count() or 1, main.size // tuning.thread_elements),
    )
    least_part = count * (_LEAST_ENTRIES_PER_SEGMENT if reduce else 1)
    parts = max(1, min(threads // arrays, entries // least_part))
    part_entries = -(-entries // parts)
    parts = -(-entries // part_entries)
    with one_at_a_time:
        # Storing the exponentials would cost more in page faults than computing them again.
        steps = steps_of(program, kinds, reduce, whole=parts == 1, may_stash=False)

    row_shape = (*[parts] * (parts > 1), *batch, count, *heads)
    dtypes = {} if steps.passes[-1].reductions else program.class_dtypes(operands)
    types = {n: jax.ShapeDtypeStruct(row_shape, v.dtype) for n, v in steps.row_results.items()}
    types |= {name: jax.ShapeDtypeStruct(main.shape, dtype) for name, dtype in dtypes.items()}
    inputs = tuple(
        Buffer(name, dtype, (per_class, per_class and name != "segment"))
        for name, dtype, per_class in kinds
    )
    outputs = tuple(Buffer(name, each.dtype, (name in dtypes,) * 2) for name, each in types.items())
    lanes = processor.vector_bytes // working_dtype(main.dtype).itemsize
    if math.prod(heads) % 4 == 0:
        lanes = _UNROLLED_LANES
    walk, title = SegmentWalk(math.prod(heads), lanes), "Segment" + type(program).__name__
    description = compiler.Description(title, steps, walk, inputs, outputs, processor)
    sizes, tasks = SegmentSizes(count * walk.heads, entries, part_entries, arrays), parts * arrays
    return KernelCall(description, sizes, tasks, min(tasks, threads), types, parts == 1)
