"""`hardmax`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments import Axis, AxisName, Call, as_floats, row_operands, static
from jaxact._primitive import row_operation
from jaxact._sharding import on_shards, shard_count, shard_index, shard_maximum
from jaxact_kernels.maths.hardmax import Hardmax
from jaxact_kernels.maths.logits import logits, masked
from jaxact_kernels.maths.program import Tile, pinned, widen


def hardmax(
    x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None, *, axis_name: AxisName = None
) -> Array:
    """One-hot of the first maximum along `axis`: what `softmax` tends to as temperature falls.

    A row with no class left is all 0, and a NaN logit makes its row NaN. The gradient is zero.
    The arguments are those of `softmax`.

    >>> print(jaxact.hardmax(jnp.array([1.0, 3.0, 3.0])))
    [0. 1. 0.]
    """
    return _hardmax(x, where, static(axis), axis_name)


def _on_shard(call: Call, operands: Tile) -> Array:
    """The one-hot along a single axis, or none."""
    local = row_operation(Hardmax(with_max=bool(call.axis_name)), call, operands)
    if not call.axis_name:
        return local["y"]
    has_nan = shard_maximum(jnp.isnan(local["max"]).astype(jnp.int32), call) > 0
    leads = local["max"] == shard_maximum(local["max"], call)
    claim = jnp.where(leads, shard_count(call) - shard_index(call), 0)
    y = jnp.where(claim == shard_maximum(claim, call), widen(local["y"]), 0.0)
    return masked(jnp.where(has_nan, jnp.nan, y), operands, 0.0)


def _one_hot(call: Call, operands: Tile) -> Array:
    if len(call.axes) <= 1:
        return on_shards(_on_shard, call, operands, per_class=True)
    # The first maximum lies in the first line that holds one. `axis_name` splits the first axis.
    *others, last = sorted(call.axes)
    peaks = jnp.max(logits(jax.tree.map(pinned, operands)), last, keepdims=True, initial=-jnp.inf)
    line = _one_hot(dataclasses.replace(call, axes=tuple(others)), {"x": peaks})
    within = _one_hot(dataclasses.replace(call, axes=(last,), axis_name=()), operands)
    return masked(widen(line) * widen(within), operands, 0.0)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _hardmax(x: ArrayLike, where: ArrayLike | None, axis: Axis, axis_name: AxisName) -> Array:
    x = jax.lax.stop_gradient(as_floats("x", x))
    call, operands = row_operands("hardmax", {"x": ("x", x)}, where, {}, axis, "auto", axis_name)
    return _one_hot(call, operands).astype(x.dtype)
