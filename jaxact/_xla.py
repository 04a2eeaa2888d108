"""The XLA route: a row program on whole arrays, in plain operations that XLA can fuse."""

import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths.program import RowProgram, Tile, absorb, whole_tile


def run(program: RowProgram, operands: Tile, axes: tuple[int, ...]) -> Tile:
    """The outputs of `program` in the working dtype, at shapes that broadcast to their own."""
    tile = whole_tile(operands, axes[-1] if axes else 0)
    shape = jnp.broadcast_shapes(*(value.shape for value in operands.values()))

    def along_row(value: Array) -> Array:
        sizes = [
            shape[axis] if axis in axes else value.shape[axis] for axis in range(-len(shape), 0)
        ]
        return jnp.broadcast_to(value, sizes)

    def maximum(peaks: list[Array]) -> Array:
        return jnp.max(along_row(peaks[0]), axes, keepdims=True, initial=-jnp.inf)

    def total(terms: list[Tile]) -> Tile:
        return {
            name: jnp.sum(along_row(term), axes, keepdims=True) for name, term in terms[0].items()
        }

    values: Tile = {}
    if program.reduces:
        values = program.finish(tile, absorb(program, {}, None, [tile], maximum, total))
    return {name: values[name] for name in program.row_outputs()} | program.emit(tile | values)
