"""A row program on whole arrays, in plain operations that XLA can fuse and JAX differentiate."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths.online import absorb
from jaxact_kernels.maths.operands import Tile, main_operand
from jaxact_kernels.maths.precision import widen, widen_as_rounded
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.maths.softmax import Softmax


def run(program: RowProgram, operands: Tile, axes: tuple[int, ...]) -> Tile:
    """All results of `program`, in the working dtype and at shapes that broadcast to their own."""
    shape = jnp.broadcast_shapes(*(value.shape for value in operands.values()))
    if isinstance(program, Softmax):
        # XLA has fused routines for a whole softmax, which it finds only if it is spelled the usual
        # way: with a division, and one conversion of the logits (JAX 0.10.2 to 0.12.2).
        program, tile = Softmax(divides=True), jax.tree.map(widen, operands)
    else:
        tile = whole_tile(operands, axes[-1] if axes else None)

    def along_row(value: Array) -> Array:
        sizes = [
            shape[axis] if axis in axes else value.shape[axis] for axis in range(-len(shape), 0)
        ]
        return jnp.broadcast_to(value, sizes)

    def maximum(peaks: list[Array], initial: float = -jnp.inf) -> Array:
        return jnp.max(along_row(peaks[0]), axes, keepdims=True, initial=initial)

    def total(terms: list[Tile]) -> Tile:
        return {
            name: maximum([term], initial=0)
            if name in program.maxima
            else jnp.sum(along_row(term), axes, keepdims=True)
            for name, term in terms[0].items()
        }

    values: Tile = {}
    if program.reduces:
        values = program.finish(tile, absorb(program, {}, None, [tile], maximum, total))
    return values | program.emit(tile | values)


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
