"""The XLA route: a row program on whole arrays, in plain operations that XLA can fuse."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths.program import RowProgram, Tile, absorb, whole_tile, widen
from jaxact_kernels.maths.softmax import Softmax


def run(program: RowProgram, operands: Tile, axes: tuple[int, ...]) -> Tile:
    """The outputs of `program` in the working dtype, at shapes that broadcast to their own."""
    shape = jnp.broadcast_shapes(*(value.shape for value in operands.values()))
    if isinstance(program, Softmax):
        # XLA has fused routines for a whole softmax, which it finds if it is spelled the usual
        # way. They read the logits through one conversion, and keep no statistics of them.
        program, tile = Softmax(divides=True), jax.tree.map(widen, operands)
    else:
        tile = whole_tile(operands, axes[-1] if axes else None)

    def along_row(value: Array) -> Array:
        sizes = [
            shape[axis] if axis in axes else value.shape[axis] for axis in range(-len(shape), 0)
        ]
        return jnp.broadcast_to(value, sizes)

    def maximum(peaks: list[Array]) -> Array:
        (peak,) = peaks
        return jnp.max(along_row(peak), axes, keepdims=True, initial=-jnp.inf)

    def total(tiles: list[Tile]) -> Tile:
        (terms,) = tiles
        return {
            name: (jnp.max if name in program.maxima else jnp.sum)(
                along_row(term), axes, keepdims=True, initial=0 if name in program.maxima else None
            )
            for name, term in terms.items()
        }

    values: Tile = {}
    if program.reduces:
        values = program.finish(tile, absorb(program, {}, None, [tile], maximum, total))
    return {name: values[name] for name in program.row_outputs()} | program.emit(tile | values)
