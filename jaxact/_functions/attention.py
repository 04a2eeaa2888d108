"""`flax_attention`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jaxact._arguments.arrays import (
    as_array,
    as_floats,
    as_jit_argument,
    broadcast_shape,
    float_result,
    with_rank,
)
from jaxact._arguments.options import SOFT_CAP
from jaxact._functions.softmax import softmax
from jaxact._rows.soft_cap import soft_capped
from jaxact_kernels.maths.precision import working_dtype

Einsum = Callable[..., Array]


def flax_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    module: Any = None,
    *,
    is_causal: bool = False,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Einsum | None = None,
    attn_weights_value_einsum: Einsum | None = None,
    sinks: ArrayLike | None = None,
    soft_cap: ArrayLike | None = None,
) -> Array:
    """Dot-product attention, to pass as `attention_fn` to a Flax linen or nnx layer.

    It matches Flax's own, dropout included, except that a query with no key left gives zeros. It
    holds all the weights in memory, so it is not flash attention. Bind `sinks` and `soft_cap` with
    `functools.partial`.

    Args:
        query: Shape `(..., queries, heads, features)`.
        key: Shape `(..., keys, key_heads, features)`, where `key_heads` divides `heads`.
        value: Shape `(..., keys, key_heads, value_features)`.
        bias: Added to the scores. Broadcasts to `(..., heads, queries, keys)`.
        mask: Of any dtype; zero removes a key. Broadcasts like `bias`.
        broadcast_dropout: Whether all examples and heads share one dropout mask.
        dropout_rng: The random key for dropout.
        dropout_rate: From 0 up to, but not including, 1.
        deterministic: Whether dropout is off.
        dtype: That of the computation; by default that of the inputs.
        precision: That of the two matrix products.
        module: The Flax module in which to sow the weights, as "attention_weights".
        is_causal: Whether query `i` sees only the keys up to `i`.
        force_fp32_for_softmax: Whether the weights, and so the result, are float32.
        qk_attn_weights_einsum: Replaces `jnp.einsum` for the scores, as in linen.
        attn_weights_value_einsum: Replaces it for the weighted sum.
        sinks: A score for each head, or one for all, which takes weight and has no value.
        soft_cap: A scalar `c`. Each score becomes `c * tanh(score / c)`, before `bias` is added.
            It does not apply to `sinks`.

    Returns:
        An array of shape `(..., queries, heads, value_features)`.

    Raises:
        ValueError: If shapes do not fit, an option is out of range, or dropout has no key.

    Examples:
        >>> query, key, value = jnp.ones((2, 1, 4)), jnp.ones((2, 1, 4)), jnp.eye(2)[:, None]
        >>> print(jaxact.flax_attention(query, key, value, is_causal=True, sinks=2.0)[:, 0])
        [[0.5   0.   ]
         [0.333 0.333]]
    """
    named = {"query": query, "key": key, "value": value}
    arrays = [as_array(name, as_jit_argument(each)) for name, each in named.items()]
    dtype = float_result(*arrays) if dtype is None else dtype
    query, key, value = (each.astype(dtype) for each in arrays)
    _check_shapes(query, key, value)
    einsum = functools.partial(jnp.einsum, precision=precision)

    with jax.named_scope("flax_attention"), jax.numpy_rank_promotion("allow"):
        scores = _scores(query, key, qk_attn_weights_einsum or einsum)
        weights_dtype = working_dtype(dtype) if force_fp32_for_softmax else dtype
        weights = _weights(scores, bias, mask, is_causal, sinks, soft_cap, weights_dtype)
        if module is not None:
            module.sow("intermediates", "attention_weights", weights)
        if not deterministic and dropout_rate != 0.0:
            weights = _dropout(weights, dropout_rng, dropout_rate, broadcast_dropout, dtype)
        return _weighted_sum(
            weights, value.astype(weights.dtype), attn_weights_value_einsum or einsum
        )


def _check_shapes(query: Array, key: Array, value: Array) -> None:
    fits = (
        query.ndim == key.ndim >= 3
        and (query.shape[:-3], query.shape[-1]) == (key.shape[:-3], key.shape[-1])
        and key.shape[:-1] == value.shape[:-1]
        and query.shape[-2] % key.shape[-2] == 0
    )
    if not fits:
        raise ValueError(
            "`query` must have shape (..., queries, heads, features), `key` (..., keys, key_heads, "
            "features) and `value` (..., keys, key_heads, value_features), where key_heads divides "
            f"heads; got {query.shape}, {key.shape} and {value.shape}."
        )


def _scores(query: Array, key: Array, einsum: Einsum) -> Array:
    *batch, queries, heads, features = query.shape
    query, key_heads = query / math.sqrt(features), key.shape[-2]
    if key_heads == heads:
        return einsum("...qhd,...khd->...hqk", query, key)
    grouped = query.reshape(*batch, queries, key_heads, heads // key_heads, features)
    scores = einsum("...qhgd,...khd->...hgqk", grouped, key)
    return scores.reshape(*batch, heads, *scores.shape[-2:])


def _weights(
    scores: Array,
    bias: Any,
    mask: Any,
    is_causal: bool,
    sinks: Any,
    soft_cap: Any,
    dtype: DTypeLike,
) -> Array:
    bias = None if bias is None else as_floats("bias", as_jit_argument(bias))
    where = None if mask is None else as_array("mask", as_jit_argument(mask)).astype(bool)
    broadcast_shape({"scores": scores, "bias": bias, "mask": where})
    if is_causal:
        causal = jnp.tri(scores.shape[-2], scores.shape[-1], dtype=bool)
        where = causal if where is None else where & causal
    if soft_cap is not None and jnp.ndim(soft_cap):
        raise ValueError(f"`soft_cap` must be a scalar; got shape {jnp.shape(soft_cap)}.")
    if soft_cap is not None and (bias is not None or sinks is not None):
        cap = SOFT_CAP.as_array(SOFT_CAP.checked(soft_cap), working_dtype(scores.dtype))
        scores, soft_cap = soft_capped(scores, with_rank(cap, scores.ndim)), None
    if bias is not None:
        scores = jnp.add(*(each.astype(float_result(scores, bias)) for each in (scores, bias)))
    if sinks is not None:
        sinks = as_floats("sinks", as_jit_argument(sinks))
        if sinks.shape not in ((), scores.shape[-3:-2]):
            raise ValueError(
                f"`sinks` must be a scalar or have one value per head, shape "
                f"{scores.shape[-3:-2]}; got shape {sinks.shape}."
            )
        sinks = sinks[..., None]
    return softmax(scores, where=where, soft_cap=soft_cap, sink=sinks, dtype=dtype)


def _dropout(
    weights: Array, rng: Array | None, rate: float, is_shared: bool, dtype: DTypeLike
) -> Array:
    """The same draw and the same rounding as Flax's."""
    if not 0.0 <= rate < 1.0:
        raise ValueError(f"`dropout_rate` must be at least 0 and below 1; got {rate!r}.")
    if rng is None:
        raise ValueError("Dropout needs `dropout_rng`; to turn it off, pass `deterministic=True`.")
    keep = jax.random.bernoulli(rng, 1.0 - rate, weights.shape[-2:] if is_shared else weights.shape)
    return weights * (keep.astype(dtype) / jnp.asarray(1.0 - rate, dtype)).astype(weights.dtype)


def _weighted_sum(weights: Array, value: Array, einsum: Einsum) -> Array:
    (*batch, heads, queries, keys), key_heads = weights.shape, value.shape[-2]
    if key_heads == heads:
        return einsum("...hqk,...khd->...qhd", weights, value)
    grouped = weights.reshape(*batch, key_heads, heads // key_heads, queries, keys)
    result = einsum("...hgqk,...khd->...qhgd", grouped, value)
    return result.reshape(*batch, queries, heads, value.shape[-1])
