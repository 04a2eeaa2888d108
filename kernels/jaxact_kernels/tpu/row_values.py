"""Values per row, packed into one array with the rows along the lanes.

A TPU pads an array's last axis to 128 lanes, so a `(rows, 1)` array would take 512 bytes a row.
The packed array is `(*outer groups, row blocks, values, rows of a block)`. It holds bits, so that
floats and integers can share it. A kernel transposes its block on the way in and on the way out.
"""

from collections.abc import Iterable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jaxact_kernels.maths.operands import Tile


def packed_shape(groups: Sequence[int], block_rows: int, values: int) -> tuple[int, ...]:
    *outer, last = groups
    return (*outer, pl.cdiv(last, block_rows), values, block_rows)


def pack(values: Tile, block_rows: int) -> Array:
    """Before a launch: one array from several of shape `(*groups, 1)`."""

    def by_block(value: Array) -> Array:
        *outer, last, _ = value.shape
        padding = [(0, 0)] * len(outer) + [(0, -last % block_rows)]
        return jnp.pad(_to_bits(value)[..., 0], padding).reshape(*outer, -1, block_rows)

    return jnp.stack([by_block(value) for value in values.values()], axis=-2)


def unpack(packed: Array, names: Iterable[str], groups: Sequence[int]) -> Tile:
    """After a launch: the floats that it stored, each of shape `(*groups, 1)`."""
    *outer, last = groups
    return {
        name: _to_floats(packed[..., index, :]).reshape(*outer, -1, 1)[..., :last, :]
        for index, name in enumerate(names)
    }


def from_block(block: Array, like: Tile) -> Tile:
    """In a kernel: what `pack(like)` holds for its rows, as columns. Masks stay integers."""
    columns = block.T
    bits = {name: columns[:, index : index + 1] for index, name in enumerate(like)}
    return {name: _to_floats(b) if _is_float(like[name]) else b for name, b in bits.items()}


def to_block(columns: Sequence[Array]) -> Array:
    """In a kernel: the block that holds these `(rows, 1)` values."""
    lane = lax.broadcasted_iota(jnp.int32, (len(columns[0]), len(columns)), 1)
    merged = jnp.zeros_like(lane)
    for index, column in enumerate(columns):
        merged = jnp.where(lane == index, _to_bits(column), merged)
    return merged.T


def _is_float(value: Array) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def _to_bits(value: Array) -> Array:
    if _is_float(value):
        return lax.bitcast_convert_type(value, jnp.int32)
    return value.astype(jnp.int32)


def _to_floats(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
