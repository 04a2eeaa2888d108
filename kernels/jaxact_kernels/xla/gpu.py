"""The XLA route on a GPU: spellings that fuse with their neighbours, and read as little as can be.

They serve in lowering rules only. Autodiff goes through the plain one in `kernel`.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.xla import kernel, one_block, one_pass
from jaxact_kernels.xla.one_step import in_one_step


def run(
    program: RowProgram,
    operands: Tile,
    axes: tuple[int, ...],
    capabilities: frozenset[str],
    auto_partitioned: bool,
) -> Tile:
    """As `kernel.run`, for GPUs of these compute capabilities."""
    if program.revisits_rows and one_block.fits(kernel.shape_of(operands), axes, capabilities):
        return one_block.run(program, operands, axes)

    tile = kernel.whole_tile(jax.tree.map(_widen_bfloat16, operands), axes[-1])
    values: Tile = {}
    if program.has_peak:
        if auto_partitioned and one_pass.needs_groups(program, tile, axes):
            # Were the classes sharded, regrouping them would send logits between devices.
            return kernel.run(program, operands, axes)
        values = program.finish(tile, one_pass.row_state(program, tile, axes, auto_partitioned))
    elif program.reduces:
        terms = in_one_step(program.terms, tile)
        values = program.finish(tile, kernel.totals(program, terms, tile, axes))
    if program.revisits_rows:
        return values | in_one_step(program.emit, tile | values)
    # A lone pass shares nothing, and in plain operations it can join a neighbour's Triton fusion.
    return values | program.emit(tile | values)


def _widen_bfloat16(value: Array) -> Array:
    """`widen_as_rounded`, in one instruction where that takes seven."""
    if value.dtype != jnp.bfloat16:
        return value
    bits = jax.lax.bitcast_convert_type(value, jnp.uint16).astype(jnp.uint32)
    return jax.lax.bitcast_convert_type(bits << 16, jnp.float32)
