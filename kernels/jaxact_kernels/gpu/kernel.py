"""The GPU row kernel: one warpgroup streams a row, or a part of one, through a row program.

Each lane keeps an online state of its own, so that lanes merge only once, after the loop.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxact_kernels.gpu import cluster
from jaxact_kernels.gpu.plan import Plan, make_plan
from jaxact_kernels.gpu.window import Row, Window
from jaxact_kernels.launch import (
    Launch,
    Refs,
    Rows,
    as_loaded,
    as_stored,
    output_type,
    run_launches,
)
from jaxact_kernels.maths.online import absorb, merge_parts
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.tuning import Tuning
from jaxact_kernels.xla.kernel import whole_tile


def run(
    program: RowProgram, rows: Rows, tuning: Tuning, capability: str | None, interpret: bool
) -> Tile:
    """The outputs of `program`. With no chip to go by, it is planned for Hopper."""
    plan = make_plan(program, rows, tuning, capability or "9.0")
    kernel = functools.partial(_launch, plan, interpret)
    return run_launches(kernel, program, rows, one_launch=plan.parts == 1 or plan.clustered)


def _launch(plan: Plan, interpret: bool, launch: Launch) -> tuple[Tile, Tile]:
    program, rows, per_row, empty, dtypes = launch
    operands = launch.operands
    if plan.parts > 1 and not empty:
        # XLA spreads a map over the chip by itself, and moves the same bytes.
        emitted = program.emit(whole_tile(operands, -1))
        return {}, {name: emitted[name].astype(dtype) for name, dtype in dtypes.items()}

    def flat(value: Array) -> Array:
        padding = [(0, 0)] * len(rows.groups) + [(0, plan.width - rows.width)]
        return jnp.pad(as_stored(value, jnp.int8), padding).reshape(-1)

    per_class = jax.tree.map(flat, rows.per_class)
    blocks = rows.count * plan.parts
    stashed = (plan.part_steps * plan.unroll * plan.tile,)
    floats = {n: v for n, v in per_class.items() if jnp.issubdtype(v.dtype, jnp.floating)}
    half_precision = all(value.dtype.itemsize == 2 for value in floats.values())
    state, emitted = plgpu.kernel(
        lambda *refs: _Block(launch, plan, *refs).run(),
        out_type=(
            {name: output_type((blocks,), jnp.float32, operands) for name in launch.reported_state},
            {n: output_type((rows.count * plan.width,), d, operands) for n, d in dtypes.items()},
        ),
        scratch_types=[
            {
                name: plgpu.SMEM(stashed, value.dtype)
                for name, value in floats.items()
                if plan.stash
            },
            cluster.scratch(empty) if plan.clustered else {},
        ],
        grid=(rows.count if plan.clustered else blocks,),
        grid_names=("block",),
        kernel_name=f"jaxact_{type(program).__name__}",
        **(cluster.dimensions(plan.parts) if plan.clustered else {}),
        # The fast exponential is good to 2 ULP of float32; the fast tanh only to 11 bits.
        compiler_params=plgpu.CompilerParams(
            approx_math=half_precision and "soft_cap" not in operands,
            # Warpgroup semantics cannot broadcast a scalar mask (JAX 0.11.2 to 0.12.2), and with
            # every layout given there is nothing for it to infer.
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    )(per_class, {name: as_stored(value, jnp.int32).reshape(-1) for name, value in per_row.items()})
    state = {name: value.reshape(*rows.groups, plan.parts) for name, value in state.items()}
    return (
        {name: value[..., :1] for name, value in state.items()} if plan.clustered else state,
        {n: v.reshape(*rows.groups, plan.width)[..., : rows.width] for n, v in emitted.items()},
    )


def _lanewise(combine: Callable[[Any, Any], Any]) -> Callable[[Sequence[Any]], Any]:
    return lambda values: functools.reduce(functools.partial(jax.tree.map, combine), values)


def _across_lanes(
    values: Sequence[Array], combine: Callable[..., Array], reduce: Callable[..., Array]
) -> Array:
    """One value from windows of several sizes, with one trip across the warps for each size."""
    sizes = sorted({value.shape for value in values})
    alike = ([value for value in values if value.shape == size] for size in sizes)
    return functools.reduce(combine, (reduce(functools.reduce(combine, group)) for group in alike))


class _Block:
    """The work of one thread block."""

    def __init__(self, launch: Launch, plan: Plan, *refs: Refs) -> None:
        self.program, self.plan, self.empty = launch.program, plan, launch.empty_state
        self.operands = operands = launch.operands
        self.inputs, row_refs, self.states, self.outputs, self.stash, self.exchange = refs
        block = lax.axis_index("block")
        if plan.clustered:
            index, self.part = block, cluster.rank()
        else:
            index, self.part = lax.div(block, plan.parts), lax.rem(block, plan.parts)
        self.slot = index * plan.parts + self.part
        self.row = Row(index, launch.rows, plan)
        self.values = as_loaded({name: ref[index] for name, ref in row_refs.items()}, operands)
        self.first_step: Array | int = 0
        self.step_count: Array | int = plan.steps
        if plan.parts > 1:
            self.first_step = self.part * plan.part_steps
            self.step_count = jnp.clip(plan.steps - self.first_step, 0, plan.part_steps)

    def run(self) -> None:
        state = self.absorb_bulk() if self.empty and self.plan.steps else None
        windows = self.row.ends()
        ends = [self.tile(window, self.row.read(self.inputs, window)) for window in windows]
        if self.empty:
            state = self.absorb_ends(state, windows, ends) if ends else state
            assert state is not None
            if self.plan.clustered:
                lanes = cluster.exchange(state, self.empty, self.exchange, self.plan.parts)
                state = merge_parts(self.program, self.values, lanes)
            for name, ref in self.states.items():
                ref[self.slot] = state[name]
            self.values = self.values | self.program.finish(self.values, state)
        if self.outputs:
            self.emit_ends(windows, ends)
            if self.plan.steps:
                self.emit_bulk()
        if self.plan.clustered:
            cluster.leave(self.exchange)

    def tile(self, window: Window, raw: Tile) -> Tile:
        column = {"column": window.columns()} if "label" in self.values else {}
        return as_loaded(raw, self.operands) | column

    def step_windows(self, step: Array) -> list[tuple[Window, Any]]:
        """The windows of one of this block's steps, each with its place in the stash."""
        unroll, size = self.plan.unroll, self.plan.tile
        return [
            (
                self.row.tile((self.first_step + step) * unroll + k),
                pl.ds((step * unroll + k) * size, size),
            )
            for k in range(unroll)
        ]

    def absorb_bulk(self) -> Tile:
        def absorb_step(step: Array, lanes: Tile) -> Tile:
            windows = self.step_windows(step)
            loaded = [self.row.read(self.inputs, window) for window, _ in windows]
            for name, ref in self.stash.items():
                for (_, place), raw in zip(windows, loaded, strict=True):
                    ref[place] = raw[name]
            tiles = [
                self.tile(window, raw) for (window, _), raw in zip(windows, loaded, strict=True)
            ]
            return absorb(
                self.program,
                self.values,
                lanes,
                tiles,
                _lanewise(jnp.maximum),
                _lanewise(operator.add),
            )

        window = self.row.tile(0)
        start = {
            name: plgpu.layout_cast(jnp.full((window.size,), value, jnp.float32), window.layout)
            for name, value in self.empty.items()
        }
        lanes = lax.fori_loop(0, self.step_count, absorb_step, start)
        return merge_parts(self.program, self.values, lanes)

    def absorb_ends(self, state: Tile | None, windows: list[Window], tiles: list[Tile]) -> Tile:
        def counted(window: Window, tile: Tile) -> Tile:
            if window.counted is None and self.plan.parts == 1:
                return tile
            low, high = window.counted or (0, self.plan.width)
            if self.plan.parts > 1:  # the ends count for the first part only
                high = jnp.where(self.part == 0, high, 0)
            return tile | {"valid": (window.columns() >= low) & (window.columns() < high)}

        def maximum(peaks: list[Array]) -> Array:
            return _across_lanes(peaks, jnp.maximum, jnp.max)

        def total(terms: list[Tile]) -> Tile:
            return {
                n: _across_lanes([t[n] for t in terms], operator.add, jnp.sum) for n in terms[0]
            }

        return absorb(
            self.program, self.values, state, list(map(counted, windows, tiles)), maximum, total
        )

    def emit(self, window: Window, tile: Tile) -> None:
        self.row.write(self.outputs, window, self.program.emit(self.values | tile))

    def emit_ends(self, windows: list[Window], tiles: list[Tile]) -> None:
        for window, tile in zip(windows, tiles, strict=True):
            self.emit(window, tile)

    def emit_bulk(self) -> None:
        unstashed = {name: ref for name, ref in self.inputs.items() if name not in self.stash}

        @pl.loop(0, self.step_count)
        def _(turn: Array) -> None:
            # Backwards, so that a second read starts with what is most likely still in the L2.
            windows = self.step_windows(self.step_count - 1 - turn)
            loaded = [
                self.row.read(unstashed, window)
                | {name: window.load(ref, place) for name, ref in self.stash.items()}
                for window, place in windows
            ]
            for (window, _), raw in zip(windows, loaded, strict=True):
                self.emit(window, self.tile(window, raw))
