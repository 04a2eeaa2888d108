"""`hardmax`."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments.arrays import as_floats
from jaxact._arguments.calls import Axis, AxisName, Settings, compiled, settings_for
from jaxact._arguments.logits import as_logits
from jaxact._dispatch.call import Call, RowFunction
from jaxact._dispatch.primitive import row_operation
from jaxact._rows.records import Logits, as_tile
from jaxact._rows.sharding import on_shards, shard_count, shard_index, shard_maximum
from jaxact_kernels.maths import logits as maths
from jaxact_kernels.maths.hardmax import Hardmax
from jaxact_kernels.maths.precision import widen, widen_as_rounded

_HARDMAX = RowFunction("hardmax")


def hardmax(
    x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None, *, axis_name: AxisName = None
) -> Array:
    """One-hot of the first maximum along `axis`: what `softmax` tends to as temperature falls.

    A row with no class left is all 0, and a NaN logit makes its row NaN. The gradient is zero.
    The arguments are those of `softmax`. Of several axes, `axis_name` splits the first.

    Returns:
        Zeros and ones like `x`.

    Raises:
        ValueError: If shapes do not fit.
        TypeError: If `x` is complex, or `where` holds floats.

    Examples:
        >>> print(jaxact.hardmax(jnp.array([1.0, 3.0, 3.0])))
        [0. 1. 0.]
    """
    return _hardmax(settings_for(x, axis, "auto", axis_name), x, where)


@compiled(_HARDMAX.name)
def _hardmax(settings: Settings, x: ArrayLike, where: ArrayLike | None) -> Array:
    x = jax.lax.stop_gradient(as_floats("x", x))
    return _one_hot(*as_logits(_HARDMAX, settings, "x", x, where)).astype(x.dtype)


def _one_hot(call: Call, logits: Logits) -> Array:
    if len(call.axes) <= 1:
        return on_shards(_on_shard, call, logits, per_class=True)
    # The first maximum lies in the first line that holds one.
    *others, last = sorted(call.axes)
    tile = as_tile(logits, x=widen_as_rounded(logits.x))
    peaks = jnp.max(maths.logits(tile), last, keepdims=True, initial=-jnp.inf)
    line = _one_hot(dataclasses.replace(call, axes=tuple(others)), Logits(peaks))
    within = _one_hot(dataclasses.replace(call, axes=(last,), axis_name=()), logits)
    return maths.masked(widen(line) * widen(within), tile, 0.0)


def _on_shard(call: Call, logits: Logits) -> Array:
    """The one-hot along a single axis, or none."""
    tile = as_tile(logits)
    local = row_operation(Hardmax(with_max=bool(call.axis_name)), call, tile)
    if not call.axis_name:
        return local["one_hot"]
    has_nan = shard_maximum(jnp.isnan(local["max"]).astype(jnp.int32), call) > 0
    leads = local["max"] == shard_maximum(local["max"], call)
    claim = jnp.where(leads, shard_count(call) - shard_index(call), 0)
    one_hot = jnp.where(claim == shard_maximum(claim, call), widen(local["one_hot"]), 0.0)
    return maths.masked(jnp.where(has_nan, jnp.nan, one_hot), tile, 0.0)
