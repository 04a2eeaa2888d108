"""The functions that the benchmarks time, each beside its peers. Add one here, and it is in all."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxact

_CAP, _TEMPERATURE, _SINK, _SMOOTHING, _Z_LOSS = 30.0, 0.7, 2.0, 0.1, 1e-4


@dataclasses.dataclass(frozen=True)
class Function:
    """`ours` and `peer` take the logits and `second`; row functions also `axis` and `where`."""

    ours: Callable[..., Any]
    peer: Callable[..., Any]  # jax.nn or optax, or the usual composition of the two
    torch: Callable[..., Any] | None = None  # takes the torch module first
    second: str | None = None  # "labels", "probabilities" or "logits"
    is_loss: bool = False
    by_rows: bool = True
    per_class: bool = False  # whether the result is as large as the logits
    domain: str = "logits"


def _peer_entropy(x: Array, axis: int, where: Array | None) -> Array:
    log_p = jax.nn.log_softmax(x, axis, where)
    return -jnp.sum(jnp.exp(log_p) * (log_p if where is None else jnp.where(where, log_p, 0)), axis)


def _peer_log_prob_and_entropy(x: Array, labels: Array, axis: int, where: Array | None) -> Any:
    loss = optax.softmax_cross_entropy_with_integer_labels(x, labels, axis, where)
    return -loss, _peer_entropy(x, axis, where)


def _peer_kl(x: Array, target: Array, axis: int, where: Array | None) -> Array:
    log_p, log_q = (jax.nn.log_softmax(each, axis, where) for each in (x, target))
    log_ratio = log_q - log_p if where is None else jnp.where(where, log_q - log_p, 0)
    return jnp.sum(jnp.exp(log_q) * log_ratio, axis)


def _peer_js(x: Array, target: Array, axis: int, where: Array | None) -> Array:
    log_p, log_q = (jax.nn.log_softmax(each, axis, where) for each in (x, target))
    finite = [each if where is None else jnp.where(where, each, 0) for each in (log_p, log_q)]
    log_m = jnp.logaddexp(*finite) - math.log(2)
    terms = jnp.exp(log_p) * (finite[0] - log_m) + jnp.exp(log_q) * (finite[1] - log_m)
    return 0.5 * jnp.sum(terms, axis)


def _peer_hardmax(x: Array, axis: int, where: Array | None) -> Array:
    best = jnp.argmax(x if where is None else jnp.where(where, x, -jnp.inf), axis)
    return jax.nn.one_hot(best, x.shape[axis], dtype=x.dtype, axis=axis)


def _peer_focal(x: Array, labels: Array, axis: int, where: Array | None) -> Array:
    loss = optax.softmax_cross_entropy_with_integer_labels(x, labels, axis, where)
    return (1 - jnp.exp(-loss)) ** 2 * loss


def _peer_capped(x: Array, axis: int, where: Array | None) -> Array:
    return jax.nn.softmax(_CAP * jnp.tanh(x / _CAP) / _TEMPERATURE, axis, where)


def _peer_sink(x: Array, axis: int, where: Array | None) -> Array:
    """With the sink in the normaliser, which is faster than appending it to the logits."""
    x = x if where is None else jnp.where(where, x, -jnp.inf)
    peak = jax.lax.stop_gradient(jnp.max(x, axis, keepdims=True, initial=_SINK))
    e = jnp.exp(x - peak)
    return e / (jnp.sum(e, axis, keepdims=True) + jnp.exp(_SINK - peak))


def _peer_wide_log_softmax(x: Array, axis: int, where: Array | None) -> Array:
    return jax.nn.log_softmax(x.astype(jnp.float32), axis, where)


def _peer_smoothed(x: Array, labels: Array, axis: int, where: Array | None) -> Array:
    smoothed = optax.smooth_labels(labels, _SMOOTHING, axis=axis, where=where)
    loss = optax.softmax_cross_entropy(x, smoothed, axis, where)
    return loss + _Z_LOSS * jax.nn.logsumexp(x, axis, where=where) ** 2


def _online(x: Array, axis: int, where: Array | None, **keywords: Any) -> Array:
    return jaxact.OnlineSoftmax.from_logits(x, axis, where, **keywords).logsumexp()


def _torch_cross_entropy(torch: Any, x: Any, labels: Any) -> Any:
    return torch.nn.functional.cross_entropy(x, labels, reduction="none")


def _torch_binary(torch: Any, x: Any, labels: Any) -> Any:
    return torch.nn.functional.binary_cross_entropy_with_logits(x, labels, reduction="none")


_loss = functools.partial(Function, is_loss=True)
_elementwise = functools.partial(Function, by_rows=False, per_class=True)

# The most important come first, since a run on an accelerator stops at its deadline.
FUNCTIONS = {
    "softmax": Function(
        jaxact.softmax, jax.nn.softmax, lambda t, x: t.softmax(x, -1), per_class=True
    ),
    "logsumexp": Function(jaxact.logsumexp, jax.nn.logsumexp, lambda t, x: t.logsumexp(x, -1)),
    "integer cross-entropy": _loss(
        jaxact.softmax_cross_entropy_with_integer_labels,
        optax.softmax_cross_entropy_with_integer_labels,
        _torch_cross_entropy,
        "labels",
    ),
    "log_softmax": Function(
        jaxact.log_softmax, jax.nn.log_softmax, lambda t, x: t.log_softmax(x, -1), per_class=True
    ),
    "dense cross-entropy": _loss(
        jaxact.softmax_cross_entropy,
        optax.softmax_cross_entropy,
        _torch_cross_entropy,
        "probabilities",
    ),
    "binary cross-entropy": _elementwise(
        jaxact.sigmoid_binary_cross_entropy,
        optax.sigmoid_binary_cross_entropy,
        _torch_binary,
        "probabilities",
        is_loss=True,
    ),
    "focal loss": _elementwise(
        jaxact.sigmoid_focal_loss, optax.sigmoid_focal_loss, None, "probabilities", is_loss=True
    ),
    "entropy": _loss(jaxact.entropy, _peer_entropy),
    "log_prob_and_entropy": _loss(
        jaxact.log_prob_and_entropy, _peer_log_prob_and_entropy, None, "labels"
    ),
    "KL divergence": _loss(jaxact.softmax_kl_divergence, _peer_kl, None, "logits"),
    "JS divergence": _loss(jaxact.softmax_js_divergence, _peer_js, None, "logits"),
    "sigmoid": _elementwise(jaxact.sigmoid, jax.nn.sigmoid, lambda t, x: t.sigmoid(x)),
    "softplus": _elementwise(
        jaxact.softplus, jax.nn.softplus, lambda t, x: t.nn.functional.softplus(x)
    ),
    "log_sigmoid": _elementwise(
        jaxact.log_sigmoid, jax.nn.log_sigmoid, lambda t, x: t.nn.functional.logsigmoid(x)
    ),
    "logit": _elementwise(
        jaxact.logit, jax.scipy.special.logit, lambda t, x: t.logit(x), domain="fractions"
    ),
    "log1mexp": _elementwise(jaxact.log1mexp, jax.nn.log1mexp, domain="fractions"),
    "hardmax": Function(jaxact.hardmax, _peer_hardmax, per_class=True),
    "OnlineSoftmax": Function(_online, jax.nn.logsumexp),
    "silu": _elementwise(jaxact.silu, jax.nn.silu, lambda t, x: t.nn.functional.silu(x)),
    "logmeanexp": Function(jaxact.logmeanexp, jax.nn.logmeanexp),
    "softmax focal loss": _loss(jaxact.softmax_focal_loss, _peer_focal, None, "labels"),
    "capped softmax": Function(
        functools.partial(jaxact.softmax, soft_cap=_CAP, temperature=_TEMPERATURE),
        _peer_capped,
        per_class=True,
    ),
    "softmax with a sink": Function(
        functools.partial(jaxact.softmax, sink=_SINK), _peer_sink, per_class=True
    ),
    "log_softmax in float32": Function(
        functools.partial(jaxact.log_softmax, dtype=jnp.float32),
        _peer_wide_log_softmax,
        per_class=True,
    ),
    "smoothed dense cross-entropy": _loss(
        functools.partial(jaxact.softmax_cross_entropy, label_smoothing=_SMOOTHING, z_loss=_Z_LOSS),
        _peer_smoothed,
        None,
        "probabilities",
    ),
}
HEADLINE = ("softmax", "logsumexp", "integer cross-entropy")
CORE = (*HEADLINE, "log_softmax", "dense cross-entropy")
WITH_KERNELS = tuple(name for name, f in FUNCTIONS.items() if f.by_rows and name != "hardmax")
