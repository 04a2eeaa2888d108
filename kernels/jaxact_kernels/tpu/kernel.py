"""The TPU row kernel: blocks of rows, whole if they fit in VMEM and tiled by columns if not."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxact_kernels.launch import Launch, Rows, output_type, run_launches
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.tpu import row_values
from jaxact_kernels.tpu.block import Arrays, Block
from jaxact_kernels.tpu.plan import Plan, make_plan, stored_dtype
from jaxact_kernels.tuning import Tuning

INTERPRETED_VMEM = 16 << 20  # the smallest generation's


def run(program: RowProgram, rows: Rows, tuning: Tuning, interpret: bool) -> Tile:
    """The outputs of `program`."""
    vmem = INTERPRETED_VMEM if interpret else pltpu.get_tpu_info().vmem_capacity_bytes
    plan = make_plan(program, rows, tuning, vmem)
    kernel = functools.partial(_launch, plan, interpret)
    return run_launches(kernel, program, rows, one_launch=plan.block_width == rows.width)


def _launch(plan: Plan, interpret: bool, launch: Launch) -> tuple[Tile, Tile]:
    program, rows, per_row, empty, dtypes = launch
    operands, reported = launch.operands, launch.reported_state
    *outer, last = rows.groups
    grid = (*outer, pl.cdiv(last, plan.block_rows), pl.cdiv(rows.width, plan.block_width))

    inputs = Arrays(
        {name: value.astype(stored_dtype(value.dtype)) for name, value in rows.per_class.items()},
        row_values.pack(per_row, plan.block_rows) if per_row else None,
    )
    class_shape = (*rows.groups, rows.width)
    state_shape = row_values.packed_shape(rows.groups, plan.block_rows, len(reported))
    outputs = Arrays(
        {name: output_type(class_shape, stored_dtype(d), operands) for name, d in dtypes.items()},
        output_type(state_shape, jnp.int32, operands) if reported else None,
    )
    carried = empty if plan.block_width < rows.width else {}
    emitted, state = pl.pallas_call(
        lambda given, per_class, per_row, scratch: Block(
            launch, plan, given, Arrays(per_class, per_row), scratch
        ).run(),
        out_shape=outputs,
        grid=grid,
        in_specs=[_blocks(plan, inputs)],
        out_specs=_blocks(plan, outputs),
        scratch_shapes=[{name: pltpu.VMEM((plan.block_rows, 1), jnp.float32) for name in carried}],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=[pltpu.PARALLEL] * (len(grid) - 1) + [pltpu.ARBITRARY],
            vmem_limit_bytes=plan.vmem_limit,
        ),
        interpret=interpret and pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2),
        name=f"jaxact_{type(program).__name__}",
    )(inputs)
    return (
        row_values.unpack(state, reported, rows.groups),
        {name: value.astype(dtypes[name]) for name, value in emitted.items()},
    )


def _blocks(plan: Plan, arrays: Arrays) -> Arrays:
    """The block of each array that a grid step is given."""

    def of_classes(array: Any) -> pl.BlockSpec:
        """Along an axis of size 1, an array gives the same block to every grid step."""
        *outer, height, width = array.shape
        shape = (*[None] * len(outer), min(height, plan.block_rows), min(width, plan.block_width))
        varies = [size > 1 for size in array.shape]
        return pl.BlockSpec(
            shape, lambda *at: tuple(i if v else 0 for i, v in zip(at, varies, strict=True))
        )

    def of_rows(packed: Any) -> pl.BlockSpec:
        *outer, values, block_rows = packed.shape
        shape = (*[None] * len(outer), values, block_rows)
        return pl.BlockSpec(shape, lambda *at: (*at[:-1], 0, 0))

    return Arrays(jax.tree.map(of_classes, arrays.per_class), jax.tree.map(of_rows, arrays.per_row))
