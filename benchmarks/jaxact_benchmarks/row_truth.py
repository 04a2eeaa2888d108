"""The row functions and their gradients in NumPy float64, with jaxact's documented edge cases.

Each takes logits in which a masked class is `-inf`, and the classes last.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from jaxact_benchmarks.truth import Values


class Truth(NamedTuple):
    value: Values
    size: Values  # of the terms that were added up for it, which rounding errors are relative to


def _exact(value: Values) -> Truth:
    return Truth(value, np.abs(value))


def _total(terms: Values) -> Values:
    return terms.sum(-1, keepdims=True)


def _log_softmax(x: Values) -> Values:
    """Unlike SciPy's, it keeps the digits of a leading class."""
    top = x.max(-1, keepdims=True)
    shifted = np.where(top == -np.inf, -np.inf, x - top)
    leader = np.arange(x.shape[-1]) == x.argmax(-1)[:, None]
    result = shifted - np.log1p(_total(np.where(leader, 0, np.exp(shifted))))
    return np.where(top < np.inf, result, np.nan)


def _finite(log_p: Values) -> Values:
    return np.where(log_p == -np.inf, 0, log_p)


def _softmax(x: Values, _: None, cotangent: Values) -> tuple[Truth, Truth]:
    p = np.exp(_log_softmax(x))
    size = p * (abs(cotangent) + _total(p * abs(cotangent)))
    return _exact(p), Truth(p * (cotangent - _total(p * cotangent)), size)


def _log_softmax_and_gradient(x: Values, _: None, cotangent: Values) -> tuple[Truth, Truth]:
    log_p, live = _log_softmax(x), np.where(x == -np.inf, 0, cotangent)
    p = np.exp(log_p)
    return _exact(log_p), Truth(live - p * _total(live), abs(live) + p * _total(abs(live)))


def _logsumexp(x: Values, *_: None) -> tuple[Truth, Truth]:
    value = special.logsumexp(x, -1)
    return Truth(value, abs(value) + abs(x.max(-1))), _exact(np.exp(_log_softmax(x)))


def _dense_loss(x: Values, labels: Values, _: None) -> tuple[Truth, Truth]:
    log_p, labels = _log_softmax(x), np.where(x == -np.inf, 0, labels)
    pull = np.exp(log_p) * _total(labels)
    return _exact(-(labels * _finite(log_p)).sum(-1)), Truth(pull - labels, pull + labels)


def _integer_loss(x: Values, labels: Values, _: None) -> tuple[Truth, Truth]:
    log_p = _log_softmax(x)
    chosen = (labels[:, None] == np.arange(x.shape[-1])) & (x != -np.inf)
    slopes = np.where(chosen, np.expm1(log_p), np.exp(log_p))
    gradient = np.where(chosen.any(-1, keepdims=True), slopes, 0)
    return _exact(np.where(chosen, -log_p, 0).sum(-1)), _exact(gradient)


def _entropy(x: Values, *_: None) -> tuple[Truth, Truth]:
    log_p = _log_softmax(x)
    p, log_p = np.exp(log_p), _finite(log_p)
    entropy = -_total(p * log_p)
    return _exact(entropy[:, 0]), Truth(-p * (log_p + entropy), p * (entropy - log_p))


def _kl_divergence(x: Values, target: Values, _: None) -> tuple[Truth, Truth]:
    log_p, log_q = _log_softmax(x), _log_softmax(np.where(x == -np.inf, -np.inf, target))
    p, q, log_p, log_q = np.exp(log_p), np.exp(log_q), _finite(log_p), _finite(log_q)
    value = Truth((q * (log_q - log_p)).sum(-1), -(q * (log_q + log_p)).sum(-1))
    return value, Truth(p - q, p + q)


# From the logits, the second argument and the cotangent, to the value and the gradient.
BY_ROWS: dict[str, Callable[[Values, Any, Any], tuple[Truth, Truth]]] = {
    "softmax": _softmax,
    "integer cross-entropy": _integer_loss,
    "logsumexp": _logsumexp,
    "log_softmax": _log_softmax_and_gradient,
    "dense cross-entropy": _dense_loss,
    "entropy": _entropy,
    "KL divergence": _kl_divergence,
}
