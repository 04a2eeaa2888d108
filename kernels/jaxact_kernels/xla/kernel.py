"""A row program on whole arrays, in plain operations that XLA can fuse and JAX differentiate."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths.online import absorb
from jaxact_kernels.maths.operands import Tile, main_operand
from jaxact_kernels.maths.precision import widen, widen_as_rounded
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.maths.softmax import Softmax
from jaxact_kernels.xla import logarithms


def run(program: RowProgram, operands: Tile, axes: tuple[int, ...]) -> Tile:
    """All results of `program`, in the working dtype and at shapes that broadcast to their own."""
    if isinstance(program, Softmax):
        # XLA has fused routines for a whole softmax, which it finds only if it is spelled the usual
        # way: with a division, and one conversion of the logits (JAX 0.10.2 to 0.12.2).
        return run_on_tile(
            dataclasses.replace(program, divides=True), jax.tree.map(widen, operands), axes
        )
    return run_on_tile(program, whole_tile(operands, axes[-1] if axes else None), axes)


def run_on_tile(program: RowProgram, tile: Tile, axes: tuple[int, ...]) -> Tile:
    program = dataclasses.replace(program, log=logarithms.log)
    values: Tile = {}
    if program.reduces:
        state = absorb(
            program,
            {},
            None,
            [tile],
            lambda peaks: _maximum(peaks[0], tile, axes, -jnp.inf),
            lambda terms: totals(program, terms[0], tile, axes),
        )
        values = program.finish(tile, state)
    return values | program.emit(tile | values)


def totals(program: RowProgram, terms: Tile, tile: Tile, axes: tuple[int, ...]) -> Tile:
    return {
        name: _maximum(term, tile, axes, 0)
        if name in program.maxima
        else jnp.sum(_along_row(term, tile, axes), axes, keepdims=True)
        for name, term in terms.items()
    }


def _maximum(value: Array, tile: Tile, axes: tuple[int, ...], initial: float) -> Array:
    return jnp.max(_along_row(value, tile, axes), axes, keepdims=True, initial=initial)


def _along_row(value: Array, tile: Tile, axes: tuple[int, ...]) -> Array:
    shape = shape_of(tile)
    sizes = [shape[axis] if axis in axes else value.shape[axis] for axis in range(-len(shape), 0)]
    return jnp.broadcast_to(value, sizes)


def shape_of(tile: Tile) -> tuple[int, ...]:
    return jnp.broadcast_shapes(*(value.shape for value in tile.values()))


def whole_tile(operands: Tile, axis: int | None) -> Tile:
    """Whole arrays as one tile, with their columns counted along `axis`."""
    tile = {
        name: (widen_as_rounded if name in ("x", "target_x") else widen)(value)
        for name, value in operands.items()
    }
    if axis is None:
        return tile | {"column": jnp.int32(0)}
    sizes = tile[main_operand(tile)].shape
    shape = [size if each == axis else 1 for each, size in enumerate(sizes, -len(sizes))]
    return tile | {"column": jax.lax.broadcasted_iota(jnp.int32, shape, axis % len(shape))}
