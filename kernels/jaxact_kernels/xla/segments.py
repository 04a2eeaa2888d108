"""A row program whose rows are segments: any classes along one axis that share a "segment" id.

A value per row has one entry for each segment along that axis. Ids are in range.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths.operands import CLASS_OPERANDS, Tile
from jaxact_kernels.maths.precision import lowest
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.xla import kernel, logarithms

_IN_RANGE: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def run(
    program: RowProgram, operands: Tile, axes: tuple[int, ...], count: int, in_float64: bool = False
) -> Tile:
    """As `kernel.run`, for `count` segments.

    A scatter adds its terms one by one, so a long segment keeps its digits only `in_float64`.
    """
    program = dataclasses.replace(program, log=logarithms.log)
    (axis,), widened = axes, kernel.whole_tile(operands, None)
    ids = widened["segment"]
    row = {name: widened[name] for name in operands if name not in CLASS_OPERANDS}
    tile = widened | spread(row, ids, axis)

    def reduced(reduction: Callable[[int, Array, Array], Array], value: Array) -> Array:
        value = jnp.broadcast_to(value, jnp.broadcast_shapes(value.shape, ids.shape))
        return _along(axis, functools.partial(reduction, count), value, ids)

    values: Tile = {}
    if program.reduces:
        state = {}
        if program.has_peak:
            state["max"] = reduced(_maximum, program.peak(tile))
        terms = program.terms(tile | spread(state, ids, axis))
        total = _wide_total if in_float64 else _total
        values = program.finish(row, state | {n: reduced(total, t) for n, t in terms.items()})
    return values | program.emit(tile | spread(values, ids, axis))


def spread(row: Tile, ids: Array, axis: int) -> Tile:
    """For each class, the values of its segment."""
    return {name: _along(axis, _take, value, ids) for name, value in row.items()}


def _along(
    axis: int, function: Callable[[Array, Array], Array], values: Array, ids: Array
) -> Array:
    """A function of arrays whose classes come first, mapped over the axes that vmap has added."""
    if values.ndim == -axis:
        return function(values, ids.reshape(ids.shape[0]))
    inner = functools.partial(_along, axis, function)
    if values.shape[0] == ids.shape[0] == 1:
        return inner(values[0], ids[0])[None]
    dims = [None if each.shape[0] == 1 else 0 for each in (values, ids)]
    return jax.vmap(inner, dims)(
        *(each[0] if each.shape[0] == 1 else each for each in (values, ids))
    )


def _take(values: Array, ids: Array) -> Array:
    return values.at[ids].get(**_IN_RANGE)


def _maximum(count: int, values: Array, ids: Array) -> Array:
    start = jnp.full_like(values, lowest(values), shape=(count, *values.shape[1:]))
    return start.at[ids].max(values, **_IN_RANGE)


def _total(count: int, values: Array, ids: Array) -> Array:
    return jnp.zeros_like(values, shape=(count, *values.shape[1:])).at[ids].add(values, **_IN_RANGE)


def _wide_total(count: int, values: Array, ids: Array) -> Array:
    with jax.enable_x64(True):
        return _total(count, values.astype(jnp.float64), ids).astype(values.dtype)
