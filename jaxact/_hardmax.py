"""`hardmax`."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments import Axis, AxisName, Call, as_floats, row_operands, static, with_rank
from jaxact._sharding import on_shards, shard_count, shard_index, shard_maximum
from jaxact_kernels.maths.logits import logits, masked
from jaxact_kernels.maths.program import Tile, pinned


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
    x = logits(jax.tree.map(pinned, operands))

    def maximum(value: Array, initial: float) -> Array:
        return jnp.max(value, call.axes, keepdims=True, initial=initial)

    chosen = (x == shard_maximum(maximum(x, -jnp.inf), call)) & (x != -jnp.inf)
    # Ties go to the lowest index, axis by axis. Shards split the first of the axes.
    for order, axis in enumerate(sorted(call.axes)):
        size = x.shape[axis]
        index = jnp.arange(size, dtype=jnp.int32) + (0 if order else shard_index(call) * size)
        from_end = size * shard_count(call) - jnp.moveaxis(with_rank(index, x.ndim), -1, axis)
        chosen &= from_end == shard_maximum(maximum(jnp.where(chosen, from_end, 0), 0), call)
    has_nan = shard_maximum(maximum(jnp.isnan(x).astype(jnp.int32), 0), call) > 0
    return masked(jnp.where(has_nan, jnp.nan, chosen.astype(x.dtype)), operands, 0.0)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _hardmax(x: ArrayLike, where: ArrayLike | None, axis: Axis, axis_name: AxisName) -> Array:
    x = jax.lax.stop_gradient(as_floats("x", x))
    call, operands = row_operands("hardmax", {"x": ("x", x)}, where, {}, axis, "xla", axis_name)
    # On an Explicit mesh any of several class axes may be the split one; JAX's own rules serve.
    if len(call.axes) > 1:
        return _on_shard(call, operands).astype(x.dtype)
    return on_shards(_on_shard, call, operands, per_class=True).astype(x.dtype)
