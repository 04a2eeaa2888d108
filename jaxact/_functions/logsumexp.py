"""`logsumexp`, plain and weighted."""

from typing import Any, Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxact._arguments.arrays import (
    as_floats,
    as_mask,
    float_result,
    is_complex,
    same_precision,
    with_rank,
    with_result_dtype,
)
from jaxact._arguments.calls import Axis, AxisName, Settings, compiled, settings_for
from jaxact._arguments.logits import as_logits, rows_of
from jaxact._dispatch.call import Call, RowFunction
from jaxact._dispatch.primitive import row_operation
from jaxact._dispatch.settings import Implementation
from jaxact._functions.complex import check_complex_call
from jaxact._rows.derivatives import Backward, differentiable
from jaxact._rows.records import Logits, as_tile
from jaxact._rows.sharding import on_shards, shard_maximum
from jaxact._rows.statistics import log_normaliser, merge_shards, statistics
from jaxact_kernels.maths.precision import narrow
from jaxact_kernels.maths.weighted import WeightedSum, WeightedSumGradient, WeightGradient
from jaxact_kernels.xla.logarithms import log, log1p

_LOGSUMEXP = RowFunction("logsumexp")


@overload
def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: Literal[False] = False,
    where: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array: ...


@overload
def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    *,
    return_sign: Literal[True],
    where: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> tuple[Array, Array]: ...


@overload
def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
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
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array | tuple[Array, Array]:
    """`log(sum(b * exp(a)))` along `axis`, without overflow, and accurate near zero.

    A row with no class left gives `-inf` and a zero gradient. A row with `+inf` gives `+inf`.
    The other arguments are those of `softmax`.

    Args:
        a: The logits.
        axis: The axis or axes to reduce; None for all.
        b: Weights of any sign, which broadcast against `a`. A zero removes its class.
        keepdims: Whether the reduced axes stay, with size 1.
        return_sign: Whether to return `(log(abs(sum)), sign(sum))`. If not, a negative sum is NaN.

    Returns:
        One value per row, in `dtype` or else in that of the inputs; with `return_sign`, a pair.

    Raises:
        ValueError: As for `softmax`.
        TypeError: As for `softmax`.

    Examples:
        >>> print(f"{jaxact.logsumexp(jnp.array([0.0, -20.0])):.4e}")
        2.0612e-09
    """
    settings = settings_for(a, axis, implementation, axis_name, dtype)
    return _logsumexp((settings, keepdims, return_sign), a, b, where)


@compiled(_LOGSUMEXP.name)
def _logsumexp(
    static: tuple[Settings, bool, bool], a: ArrayLike, b: ArrayLike | None, where: ArrayLike | None
) -> Array | tuple[Array, Array]:
    (settings, keepdims, return_sign), where = static, as_mask(where)
    if is_complex(a, b):
        check_complex_call(_LOGSUMEXP, settings)
        return jax.nn.logsumexp(a, settings.axis, b, keepdims, return_sign, where)
    x, dtype = with_result_dtype(as_floats("a", a), settings.dtype)
    if b is None:
        call, logits = as_logits(_LOGSUMEXP, settings, "a", x, where)
        value, sign = on_shards(_plain, call, logits)
    else:
        x, weights = same_precision(x, as_floats("b", b, beside=x))
        rows = rows_of(_LOGSUMEXP, settings, {"a": x, "b": weights, "where": where})
        call, logits = rows.call, rows.logits(x, where)
        logits = logits._replace(x=jnp.broadcast_to(logits.x, rows.shape))
        value, sign = on_shards(
            _weighted, call, _Weighted(logits, with_rank(weights, logits.x.ndim))
        )
        value = value if return_sign else jnp.where(sign < 0.0, jnp.nan, value)
    if settings.dtype is None:
        dtype = float_result(*(jnp.asarray(each) for each in (a, b) if each is not None))
    value, sign = (narrow(v if keepdims else v.squeeze(call.axes), dtype) for v in (value, sign))
    return (value, sign) if return_sign else value


def _plain(call: Call, logits: Logits) -> tuple[Array, Array]:
    value = log_normaliser(statistics(call, logits))
    return value, jnp.where(jnp.isnan(value), jnp.nan, (value != -jnp.inf).astype(value.dtype))


class _Weighted(NamedTuple):
    logits: Logits
    b: Array
    floor: Array | None = None


class _Sums(NamedTuple):
    """What `WeightedSum` finds."""

    max: Array
    top: Array
    below: Array
    ties: Array


def _weighted(call: Call, operands: _Weighted) -> tuple[Array, Array]:
    """The logarithm of the sum's size, and its sign."""
    if call.axis_name:
        # A shard whose weights are all zero needs a maximum near the row's for their gradients.
        peak = _weighted_forward(call, jax.lax.stop_gradient(operands)).max
        local = _weighted_rule(call, operands._replace(floor=shard_maximum(peak, call) - 1.0))
        sums = _Sums(**merge_shards(WeightedSum(), call, {}, local._asdict()))
    else:
        sums = _weighted_rule(call, operands)
    total = sums.top + sums.below
    sign = jnp.sign(total)
    excess = (sign * sums.top - 1.0) + sign * sums.below
    near_one, zero = jnp.abs(excess) < 0.5, total == 0.0
    far = log(jnp.where(zero, 1.0, sign * total))
    value = sums.max + jnp.where(near_one, log1p(jnp.where(near_one, excess, 0.0)), far)
    return jnp.where(zero, -jnp.inf, value), sign


def _weighted_forward(call: Call, operands: _Weighted) -> _Sums:
    tile = as_tile(operands.logits, b=operands.b, floor=operands.floor)
    return _Sums(**row_operation(WeightedSum(), call, tile))


def _weighted_backward(call: Call, step: Backward[_Weighted, _Sums]) -> Any:
    tile = as_tile(step.operands.logits, b=step.operands.b, **step.saved._asdict())
    linear = as_tile(
        max_cotangent=step.cotangents.max,
        top_cotangent=step.cotangents.top,
        below_cotangent=step.cotangents.below,
    )
    gradients = step.no_gradients
    if step.wanted.logits.x:
        dx = row_operation(WeightedSumGradient(), call, tile, linear)["dx"]
        gradients = gradients._replace(logits=Logits(dx))
    if step.wanted.b:
        gradients = gradients._replace(b=row_operation(WeightGradient(), call, tile, linear)["db"])
    return gradients


_weighted_rule = differentiable(_weighted_forward, _weighted_backward)
