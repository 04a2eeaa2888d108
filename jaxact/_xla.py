"""The XLA route: a row program on whole arrays, in plain operations that XLA can fuse."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxact import _cpu
from jaxact._cpu_elementwise import decay
from jaxact_kernels.maths.divergence import Divergence
from jaxact_kernels.maths.program import RowProgram, Tile, absorb, pinned, whole_tile, widen
from jaxact_kernels.maths.softmax import Softmax

_SHORT_SOFTMAX = 16  # columns, up to which the CPU's softmax routine is slower than a loop


def run(program: RowProgram, operands: Tile, axes: tuple[int, ...], on_cpu: bool = False) -> Tile:
    """The outputs of `program` in the working dtype, at shapes that broadcast to their own.

    `on_cpu` asks for the CPU's spelling, where `_cpu.applies`. It is not fit to be differentiated.
    """
    shape = jnp.broadcast_shapes(*(value.shape for value in operands.values()))
    on_cpu = on_cpu and bool(axes) and 0 not in shape
    # XLA has fused routines for a whole softmax, which it finds if it is spelled the usual way.
    short = on_cpu and math.prod(shape[axis] for axis in axes) <= _SHORT_SOFTMAX
    usual = isinstance(program, Softmax) and not short
    program = Softmax(divides=True) if usual else dataclasses.replace(program, exp=decay)
    folded = on_cpu and not usual
    # That softmax reads its logits through one conversion, and keeps no statistics of them.
    tile = jax.tree.map(widen, operands) if usual else whole_tile(operands, axes[-1] if axes else 0)

    def along_row(value: Array) -> Array:
        sizes = [
            shape[axis] if axis in axes else value.shape[axis] for axis in range(-len(shape), 0)
        ]
        return jnp.broadcast_to(value, sizes)

    def maximum(peaks: list[Array]) -> Array:
        (peak,) = peaks
        if folded and peak is tile["x"] and operands["x"].dtype == jnp.bfloat16:
            peak = operands["x"]  # a conversion that the terms share would be written to memory
        return pinned(jnp.max(along_row(peak), axes, keepdims=True, initial=-jnp.inf))

    def total(tiles: list[Tile]) -> Tile:
        (terms,) = tiles
        if folded:
            alike = [jnp.broadcast_to(term, shape) for term in terms.values()]
            sums = _cpu.stored_sums if isinstance(program, Divergence) else _cpu.sums
            return dict(zip(terms, sums(alike, axes), strict=True))
        return {name: jnp.sum(along_row(term), axes, keepdims=True) for name, term in terms.items()}

    values: Tile = {}
    if program.reduces:
        values = program.finish(tile, absorb(program, {}, None, [tile], maximum, total))
    if folded:
        values = jax.tree.map(_cpu.opaque, values)
    emitted = program.emit(tile | values)
    if folded:
        emitted = jax.tree.map(_cpu.vectorised, emitted)
    return {name: values[name] for name in program.row_outputs()} | emitted
