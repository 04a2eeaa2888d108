"""The TPU row kernel: blocks of rows, whole if they fit in VMEM and tiled by columns if not."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxact_kernels.launch import (
    Launch,
    Refs,
    Rows,
    as_loaded,
    as_stored,
    output_type,
    run_launches,
)
from jaxact_kernels.maths.online import absorb
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.tpu.plan import Plan, make_plan
from jaxact_kernels.tuning import Tuning

_INTERPRETED_VMEM = 16 << 20  # the smallest generation's


def run(program: RowProgram, rows: Rows, tuning: Tuning, interpret: bool) -> Tile:
    """The outputs of `program`."""
    vmem = _INTERPRETED_VMEM if interpret else pltpu.get_tpu_info().vmem_capacity_bytes
    plan = make_plan(program, rows, tuning, vmem)
    kernel = functools.partial(_launch, plan, interpret)
    return run_launches(kernel, program, rows, one_launch=plan.block_width == rows.width)


def _loadable(dtype: jnp.dtype) -> jnp.dtype:
    """TPUs have no float16."""
    return jnp.dtype(jnp.float32) if dtype == jnp.float16 else dtype


def _launch(plan: Plan, interpret: bool, launch: Launch) -> tuple[Tile, Tile]:
    program, rows, per_row, empty, dtypes = launch
    operands = launch.operands
    *outer, last = rows.groups
    grid = (*outer, pl.cdiv(last, plan.block_rows), pl.cdiv(rows.width, plan.block_width))

    def block(array: Any) -> pl.BlockSpec:
        """Along an axis of size 1, an array gives the same block to every grid step."""
        *_, height, width = array.shape
        shape = (*[None] * len(outer), min(height, plan.block_rows), min(width, plan.block_width))
        varies = [size > 1 for size in array.shape]
        return pl.BlockSpec(
            shape, lambda *at: tuple(i if v else 0 for i, v in zip(at, varies, strict=True))
        )

    inputs = {name: as_stored(value, jnp.int8) for name, value in rows.per_class.items()}
    inputs |= {name: as_stored(value, jnp.int32) for name, value in per_row.items()}
    inputs = {name: value.astype(_loadable(value.dtype)) for name, value in inputs.items()}
    outputs = (
        {name: output_type((*rows.groups, 1), jnp.float32, operands) for name in empty},
        {
            n: output_type((*rows.groups, rows.width), _loadable(d), operands)
            for n, d in dtypes.items()
        },
    )
    state, emitted = pl.pallas_call(
        functools.partial(_block, launch, plan),
        out_shape=outputs,
        grid=grid,
        in_specs=[{name: block(value) for name, value in inputs.items()}],
        out_specs=tuple({name: block(value) for name, value in part.items()} for part in outputs),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=[pltpu.PARALLEL] * (len(grid) - 1) + [pltpu.ARBITRARY],
            vmem_limit_bytes=plan.vmem_limit,
        ),
        interpret=interpret and pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2),
        name=f"jaxact_{type(program).__name__}",
    )(inputs)
    return state, {name: value.astype(dtypes[name]) for name, value in emitted.items()}


def _block(launch: Launch, plan: Plan, inputs: Refs, states: Refs, outputs: Refs) -> None:
    program, rows, empty, operands = (
        launch.program,
        launch.rows,
        launch.empty_state,
        launch.operands,
    )
    shape, step = (plan.block_rows, plan.block_width), pl.program_id(len(rows.groups))
    loaded = {name: ref[...] for name, ref in inputs.items()}
    # Masks are broadcast while they are still integers. Mosaic supports few layouts of bools, and
    # only a TPU's own compiler would tell which.
    loaded |= {
        name: jnp.broadcast_to(value.astype(jnp.int32), shape)
        for name, value in loaded.items()
        if operands[name].dtype == bool
    }
    tile = as_loaded(loaded, operands)
    tile["column"] = lax.broadcasted_iota(jnp.int32, shape, 1) + step * plan.block_width
    if rows.width % plan.block_width:
        tile["valid"] = tile["column"] < rows.width

    def maximum(peaks: list[Array]) -> Array:
        return jnp.max(jnp.broadcast_to(peaks[0], shape), 1, keepdims=True)

    def total(terms: list[Tile]) -> Tile:
        return {
            n: jnp.sum(jnp.broadcast_to(t, shape), 1, keepdims=True) for n, t in terms[0].items()
        }

    if states:
        so_far = None
        if plan.block_width < rows.width:
            # The output block stays in VMEM across a row's steps, and so carries the state.
            @pl.when(step == 0)
            def _() -> None:
                for name, ref in states.items():
                    ref[...] = jnp.full(ref.shape, empty[name], ref.dtype)

            so_far = {name: ref[...] for name, ref in states.items()}
        state = absorb(program, tile, so_far, [tile], maximum, total)
        for name, ref in states.items():
            ref[...] = state[name]
        if outputs:
            tile |= program.finish(tile, state)
    if outputs:
        for name, value in program.emit(tile).items():
            outputs[name][...] = jnp.broadcast_to(value, shape).astype(outputs[name].dtype)
