"""The work of one grid step of the TPU kernel: a block of rows, a chunk of columns at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxact_kernels.launch import Launch, Refs, as_loaded
from jaxact_kernels.maths.online import absorb
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.tpu import row_values
from jaxact_kernels.tpu.plan import LANES, Plan

Carry = TypeVar("Carry")


class Arrays(NamedTuple):
    """A launch's inputs or its outputs."""

    per_class: Refs
    per_row: Any  # as `row_values` packs them, or None if there are none


class _Chunk(NamedTuple):
    columns: Any  # its slice of the block
    shape: tuple[int, int]
    tile: Tile


class Block:
    def __init__(
        self, launch: Launch, plan: Plan, inputs: Arrays, outputs: Arrays, carried: Refs
    ) -> None:
        self.launch, self.program, self.plan = launch, launch.program, plan
        self.inputs, self.outputs, self.carried = inputs, outputs, carried
        self.step = pl.program_id(len(launch.rows.groups))
        self.stored_row: Tile = {}
        if launch.per_row:
            self.stored_row = row_values.from_block(inputs.per_row[...], launch.per_row)
        self.row = as_loaded(self.stored_row, launch.operands)

    def run(self) -> None:
        finished: Tile = {}
        if self.carried:
            self.absorb_and_carry()
        elif self.launch.empty_state:
            has_loop = self.plan.chunk_width < self.plan.block_width
            state = self.over_chunks(self.absorb, self.empty_state() if has_loop else None)
            self.report(state)
            if self.outputs.per_class:
                finished = self.program.finish(self.row, state)
        if self.outputs.per_class:
            self.over_chunks(lambda chunk, _: self.emit(chunk, finished), None)

    def absorb_and_carry(self) -> None:
        """Takes in one of a row's several blocks. Scratch memory keeps the state between them."""

        def keep(state: Tile) -> None:
            for name, ref in self.carried.items():
                ref[...] = state[name]

        pl.when(self.step == 0)(lambda: keep(self.empty_state()))
        state = self.over_chunks(self.absorb, {n: ref[...] for n, ref in self.carried.items()})
        keep(state)
        last_step = pl.cdiv(self.launch.rows.width, self.plan.block_width) - 1
        pl.when(self.step == last_step)(lambda: self.report(state))

    def empty_state(self) -> Tile:
        shape = (self.plan.block_rows, 1)
        return {n: jnp.full(shape, v, jnp.float32) for n, v in self.launch.empty_state.items()}

    def report(self, state: Tile) -> None:
        if names := self.launch.reported_state:
            self.outputs.per_row[...] = row_values.to_block([state[name] for name in names])

    def over_chunks(self, visit: Callable[[_Chunk, Any], Carry], carry: Any) -> Carry:
        """Threads `carry` through the chunks. A shorter last one follows the loop, unmasked."""
        block_width, width = self.plan.block_width, self.plan.chunk_width
        if width == block_width:
            return visit(self.only_chunk, carry)

        def turn(index: Array, carry: Carry) -> Carry:
            return visit(self.load(pl.multiple_of(index * width, LANES), width), carry)

        count, remainder = divmod(block_width, width)
        carry = lax.fori_loop(0, count, turn, carry)
        return visit(self.load(count * width, remainder), carry) if remainder else carry

    @functools.cached_property
    def only_chunk(self) -> _Chunk:
        """Loaded once, so that the compiler can share work between the two passes."""
        return self.load(0, self.plan.block_width)

    def load(self, start: Array | int, width: int) -> _Chunk:
        columns, shape = pl.ds(start, width), (self.plan.block_rows, width)
        operands, row_width = self.launch.operands, self.launch.rows.width
        stored = {name: ref[:, columns] for name, ref in self.inputs.per_class.items()}
        # Masks are broadcast while they are still integers. Mosaic supports few layouts of bools,
        # and only a TPU's own compiler would tell which.
        stored |= {
            name: jnp.broadcast_to(value.astype(jnp.int32), shape)
            for name, value in (self.stored_row | stored).items()
            if operands[name].dtype == bool
        }
        tile = as_loaded(stored, operands)
        first_column = self.step * self.plan.block_width + start
        tile["column"] = lax.broadcasted_iota(jnp.int32, shape, 1) + first_column
        if row_width % self.plan.block_width:
            tile["valid"] = tile["column"] < row_width
        return _Chunk(columns, shape, tile)

    def absorb(self, chunk: _Chunk, state: Tile | None) -> Tile:
        def reduced(reduce: Callable[..., Array], value: Array) -> Array:
            return reduce(jnp.broadcast_to(value, chunk.shape), 1, keepdims=True)

        return absorb(
            self.program,
            self.row,
            state,
            [chunk.tile],
            lambda peaks: reduced(jnp.max, peaks[0]),
            lambda terms: {name: reduced(jnp.sum, term) for name, term in terms[0].items()},
        )

    def emit(self, chunk: _Chunk, finished: Tile) -> None:
        for name, value in self.program.emit(self.row | chunk.tile | finished).items():
            ref = self.outputs.per_class[name]
            ref[:, chunk.columns] = jnp.broadcast_to(value, chunk.shape).astype(ref.dtype)
