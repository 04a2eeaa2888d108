"""`logsumexp`, plain and weighted."""

import functools
from typing import Literal, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments import (
    Axis,
    AxisName,
    Call,
    as_floats,
    float_result,
    is_complex,
    row_operands,
    static,
)
from jaxact._complex import check_complex_call
from jaxact._derivatives import Backward, differentiable
from jaxact._primitive import row_operation
from jaxact._settings import Implementation
from jaxact._sharding import on_shards, shard_maximum
from jaxact._statistics import log_normaliser, merge_shards, pick, statistics
from jaxact_kernels.maths.program import Tile, narrow
from jaxact_kernels.maths.weighted import WeightedSum, WeightedSumGradient


@overload
def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: Literal[False] = False,
    where: ArrayLike | None = None,
    *,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array: ...


@overload
def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike | None = None,
    *,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array | tuple[Array, Array]: ...


def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike | None = None,
    *,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array | tuple[Array, Array]:
    """`log(sum(b * exp(a)))` along `axis`, without overflow, and exact near zero.

    A row with no class left gives `-inf` and a zero gradient. A row with `+inf` gives `+inf`.

    Args:
        a: The logits.
        axis: The axis or axes to reduce; None for all.
        b: Weights of any sign, which broadcast against `a`. A zero removes its class.
        keepdims: Whether the reduced axes stay, with size 1.
        return_sign: Whether to return `(log(abs(sum)), sign(sum))`. If not, a negative sum is NaN.
        where, implementation, axis_name: As for `softmax`.

    >>> print(f"{jaxact.logsumexp(jnp.array([0.0, -20.0])):.4e}")
    2.0612e-09
    """
    return _logsumexp(a, b, where, static(axis), keepdims, return_sign, implementation, axis_name)


def _weighted_backward(call: Call, step: Backward) -> Tile:
    tile = pick(step.operands, "x", "b", "where") | pick(step.saved, "max", "below", "ties")
    factors = {"g_" + name: step.cotangents[name] for name in ("max", "top", "below")}
    return {
        name: row_operation(WeightedSumGradient(name), call, tile, factors)["gradient"]
        for name in sorted(step.wanted)
    }


_weighted_sum = differentiable(functools.partial(row_operation, WeightedSum()), _weighted_backward)


def _weighted(call: Call, operands: Tile) -> tuple[Array, Array]:
    if call.axis_name:
        # A shard whose weights are all zero needs a maximum near the row's for their gradients.
        peak = _weighted_sum(call, jax.lax.stop_gradient(operands))["max"]
        floor = jax.lax.stop_gradient(shard_maximum(peak, call) - 1.0)
        sums = merge_shards(
            WeightedSum(), call, {}, _weighted_sum(call, operands | {"floor": floor})
        )
    else:
        sums = _weighted_sum(call, operands)
    total = sums["top"] + sums["below"]
    sign = jnp.sign(total)
    excess = (sign * sums["top"] - 1.0) + sign * sums["below"]
    near_one, zero = jnp.abs(excess) < 0.5, total == 0.0
    far = jnp.log(jnp.where(zero, 1.0, sign * total))
    value = sums["max"] + jnp.where(near_one, jnp.log1p(jnp.where(near_one, excess, 0.0)), far)
    return jnp.where(zero, jnp.where(sums["max"] == jnp.inf, jnp.nan, -jnp.inf), value), sign


def _plain(call: Call, operands: Tile) -> tuple[Array, Array]:
    value = log_normaliser(statistics(call, operands))
    sign = jnp.where(jnp.isnan(value), jnp.nan, (value != -jnp.inf).astype(value.dtype))
    return value, sign


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6, 7))
def _logsumexp(
    a: ArrayLike,
    b: ArrayLike | None,
    where: ArrayLike | None,
    axis: Axis,
    keepdims: bool,
    return_sign: bool,
    implementation: str,
    axis_name: AxisName,
) -> Array | tuple[Array, Array]:
    if is_complex(a, b):
        check_complex_call("logsumexp", implementation, axis_name)
        return jax.nn.logsumexp(a, axis, b, keepdims, return_sign, where)
    arrays = {"x": ("a", as_floats("a", a))} | (
        {} if b is None else {"b": ("b", as_floats("b", b))}
    )
    dtype = float_result(*(jnp.asarray(each) for each in (a, b) if each is not None))
    call, operands = row_operands("logsumexp", arrays, where, {}, axis, implementation, axis_name)
    value, sign = on_shards(_plain if b is None else _weighted, call, operands)
    if b is not None and not return_sign:
        value = jnp.where(sign < 0.0, jnp.nan, value)
    value, sign = (narrow(v if keepdims else v.squeeze(call.axes), dtype) for v in (value, sign))
    return (value, sign) if return_sign else value
