"""The textbook formulas, to be run in float64 and differentiated by JAX. No jaxact code."""

import functools

import jax
import jax.numpy as jnp


def _live(x, where):
    return (x != -jnp.inf) & (True if where is None else where)


def _capped(x, live, soft_cap):
    x = jnp.where(live, x, 0.0)
    return x if soft_cap is None else soft_cap * jnp.tanh(x / soft_cap)


def _prepared(x, where, temperature=1.0, soft_cap=None):
    live = _live(x, where)
    return jnp.where(live, _capped(x, live, soft_cap) / temperature, -jnp.inf)


def logsumexp(a, axis=None, b=1.0, keepdims=False, where=None):
    a = _prepared(a, where)
    top = jax.lax.stop_gradient(jnp.where(b == 0, -jnp.inf, a).max(axis, keepdims=True))
    value = top + jnp.log(jnp.abs(jnp.sum(b * jnp.exp(a - top), axis, keepdims=True)))
    return value if keepdims else value.squeeze(axis)


def log_softmax(x, axis=-1, where=None, temperature=1.0, soft_cap=None):
    live = _live(x, where)
    z = _capped(x, live, soft_cap)
    top = jax.lax.stop_gradient(jnp.where(live, z, -jnp.inf).max(axis, keepdims=True))
    z = jnp.where(live, jnp.where(live, z - top, 0.0) / temperature, -jnp.inf)
    return jnp.where(live, z - logsumexp(z, axis, keepdims=True), -jnp.inf)


def softmax(x, axis=-1, where=None, sink=None, **options):
    if sink is None:
        return jnp.exp(log_softmax(x, axis, where, **options))
    column = jnp.broadcast_to(sink, (*x.shape[:-1], 1))
    where = jnp.concatenate([_live(x, where), jnp.ones(column.shape, bool)], -1)
    return softmax(jnp.concatenate([x, column], -1), -1, where, **options)[..., :-1]


def logmeanexp(x, axis=None, where=None):
    count = jnp.sum(jnp.ones_like(x), axis, where=where)
    return logsumexp(x, axis, where=where) - jnp.log(count)


def _by_segment(x, segment_ids, num_segments, where):
    """A copy of `x` for each segment, and the mask of that segment's entries."""
    members = segment_ids == jnp.arange(num_segments)[:, None]
    members = members.reshape(*members.shape, *[1] * (x.ndim - 1)) & _live(x, where)
    return jnp.where(members, x, 0.0), members


def segment_log_softmax(x, segment_ids, num_segments, where=None):
    copies, members = _by_segment(x, segment_ids, num_segments, where)
    log_p = log_softmax(copies, 1, members | ~members.any(1, keepdims=True))
    return jnp.where(members.any(0), jnp.where(members, log_p, 0.0).sum(0), -jnp.inf)


def segment_softmax(*arguments, **options):
    return jnp.exp(segment_log_softmax(*arguments, **options))


def segment_logsumexp(x, segment_ids, num_segments, where=None):
    copies, members = _by_segment(x, segment_ids, num_segments, where)
    total = logsumexp(copies, 1, where=members | ~members.any(1, keepdims=True))
    return jnp.where(members.any(1), total, -jnp.inf)


def _finite(log_p):
    return jnp.where(jnp.isfinite(log_p), log_p, 0.0)


def softmax_cross_entropy(
    logits, labels, axis=-1, where=None, label_smoothing=0.0, z_loss=0.0, class_weights=1.0,
    **options,
):  # fmt: skip
    """As documented for torch.nn.functional.cross_entropy."""
    live = _live(logits, where)
    spread = live / jnp.maximum(live.sum(axis, keepdims=True), 1)
    target = class_weights * ((1 - label_smoothing) * labels + label_smoothing * spread)
    loss = -jnp.sum(target * _finite(log_softmax(logits, axis, where, **options)), axis)
    if isinstance(z_loss, float) and z_loss == 0:
        return loss
    total = logsumexp(_prepared(logits, where, **options), axis, keepdims=True)
    return loss + (z_loss * total**2).squeeze(axis)


def softmax_cross_entropy_with_integer_labels(logits, labels, where=None, **options):
    one_hot = (labels[..., None] == jnp.arange(logits.shape[-1])) & _live(logits, where)
    loss = softmax_cross_entropy(logits, one_hot, -1, where, **options)
    return jnp.where(one_hot.any(-1), loss, 0.0)


def softmax_focal_loss(logits, labels, where=None, gamma=2.0, class_weights=1.0, **options):
    chosen, log_p = (
        labels[..., None] == jnp.arange(logits.shape[-1]),
        log_softmax(logits, -1, where, **options),
    )
    miss = jnp.where(chosen, 0.0, jnp.exp(log_p)).sum(-1, keepdims=True)
    p = jnp.where(chosen, jnp.exp(log_p), 0.0).sum(-1, keepdims=True)
    miss = jnp.where(p < 0.5, 1 - p, miss)
    focus = jnp.where(miss > 0, miss, 1.0) ** gamma
    return -jnp.where(chosen, class_weights * focus * _finite(log_p), 0.0).sum(-1)


def entropy(logits, axis=-1, where=None, **options):
    log_p = log_softmax(logits, axis, where, **options)
    return -jnp.sum(jnp.exp(log_p) * _finite(log_p), axis)


def log_prob_and_entropy(logits, labels, where=None, **options):
    log_p = log_softmax(logits, -1, where, **options)
    chosen = labels[..., None] == jnp.arange(logits.shape[-1])
    log_prob = jnp.where(chosen, log_p, 0.0).sum(-1)
    return log_prob, jnp.where(labels >= 0, entropy(logits, -1, where, **options), 0.0)


def softmax_kl_divergence(logits, target_logits, axis=-1, where=None, **options):
    log_p, log_q = (log_softmax(x, axis, where, **options) for x in (logits, target_logits))
    return jnp.sum(jnp.exp(log_q) * (_finite(log_q) - _finite(log_p)), axis)


def softmax_js_divergence(logits, target_logits, axis=-1, where=None, beta=0.5, **options):
    log_p, log_q = (log_softmax(x, axis, where, **options) for x in (logits, target_logits))
    p, q = jnp.exp(log_p), jnp.exp(log_q)
    top = jax.lax.stop_gradient(_finite(jnp.maximum(log_p, log_q)))
    mixture = beta * jnp.exp(log_q - top) + (1 - beta) * jnp.exp(log_p - top)
    log_m = jnp.log(jnp.where(mixture > 0, mixture, 1.0))
    of_p, of_q = (jnp.where(jnp.isfinite(each), each, top) - top - log_m for each in (log_p, log_q))
    return jnp.sum(beta * q * of_q + (1 - beta) * p * of_p, axis)


def _reduced(losses, token_weights, reduction):
    weights = jnp.broadcast_to(token_weights, losses.shape)
    total = jnp.sum(weights * losses)
    return {"none": weights * losses, "sum": total, "mean": total / weights.sum()}[reduction]


def _linear_divergence(
    function, hidden, weights, target_hidden, target_weights, bias=0.0, target_bias=0.0,
    token_weights=1.0, reduction="none", soft_cap=None, chunk_size=None, **options,
):  # fmt: skip
    both = hidden @ weights + bias, target_hidden @ target_weights + target_bias
    losses = function(*(_capped(x, True, soft_cap) for x in both), **options)
    return _reduced(losses, token_weights, reduction)


linear_softmax_kl_divergence = functools.partial(_linear_divergence, softmax_kl_divergence)
linear_softmax_js_divergence = functools.partial(_linear_divergence, softmax_js_divergence)


def linear_sigmoid_binary_cross_entropy(
    hidden,
    weights,
    labels,
    bias=0.0,
    token_weights=1.0,
    reduction="none",
    chunk_size=None,
    **options,
):
    dense = (labels[..., None] == jnp.arange(weights.shape[1])).any(-2)
    losses = sigmoid_binary_cross_entropy(hidden @ weights + bias, dense, **options).sum(-1)
    return _reduced(losses, token_weights, reduction)


def linear_softmax_cross_entropy(
    hidden,
    weights,
    labels,
    bias=0.0,
    token_weights=1.0,
    reduction="none",
    chunk_size=None,
    **options,
):
    losses = softmax_cross_entropy_with_integer_labels(hidden @ weights + bias, labels, **options)
    if reduction == "none":
        return token_weights * losses
    class_weights = options.get("class_weights", jnp.ones(weights.shape[1]))
    counted = jnp.where(losses != 0, token_weights * class_weights[labels], 0.0)
    return jnp.sum(token_weights * losses) / (counted.sum() if reduction == "mean" else 1.0)


def linear_log_prob_and_entropy(hidden, weights, labels, bias=0.0, chunk_size=None, **options):
    return log_prob_and_entropy(hidden @ weights + bias, labels, **options)


def sigmoid_binary_cross_entropy(logits, labels, pos_weight=1.0, where=True):
    hit, miss = jnp.log1p(jnp.exp(-logits)), jnp.log1p(jnp.exp(logits))
    return jnp.where(where, pos_weight * labels * hit + (1 - labels) * miss, 0.0)


def sigmoid_focal_loss(logits, labels, alpha=None, gamma=2.0, where=True):
    miss = labels / (1 + jnp.exp(logits)) + (1 - labels) / (1 + jnp.exp(-logits))
    balance = 1.0 if alpha is None else alpha * labels + (1 - alpha) * (1 - labels)
    return balance * miss**gamma * sigmoid_binary_cross_entropy(logits, labels, where=where)


def silu(x):
    return x / (1 + jnp.exp(-x))
