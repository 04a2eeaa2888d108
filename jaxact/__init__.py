"""Accurate, fast softmax, sigmoid and log-sum-exp for JAX, and the losses built on them."""

from jaxact._dispatch.explain import Explanation, explain
from jaxact._dispatch.settings import Implementation, use_implementation
from jaxact._functions.attention import flax_attention
from jaxact._functions.binary_losses import sigmoid_binary_cross_entropy, sigmoid_focal_loss
from jaxact._functions.cross_entropy import softmax_cross_entropy_with_integer_labels
from jaxact._functions.dense_cross_entropy import softmax_cross_entropy
from jaxact._functions.divergence import softmax_js_divergence, softmax_kl_divergence
from jaxact._functions.entropy import entropy, log_prob_and_entropy
from jaxact._functions.hardmax import hardmax
from jaxact._functions.linear import linear_log_prob_and_entropy, linear_softmax_cross_entropy
from jaxact._functions.linear_divergence import (
    linear_softmax_js_divergence,
    linear_softmax_kl_divergence,
)
from jaxact._functions.linear_sigmoid import linear_sigmoid_binary_cross_entropy
from jaxact._functions.log_softmax import log_softmax
from jaxact._functions.logmeanexp import logmeanexp
from jaxact._functions.logsumexp import logsumexp
from jaxact._functions.online import OnlineSoftmax
from jaxact._functions.segments import segment_log_softmax, segment_logsumexp, segment_softmax
from jaxact._functions.sigmoid import log1mexp, log_sigmoid, logit, sigmoid, softplus
from jaxact._functions.silu import silu
from jaxact._functions.softmax import softmax
from jaxact._functions.softmax_focal_loss import softmax_focal_loss
from jaxact._rows.metrics import TokenMetrics

__version__ = "0.1.0"

__all__ = [
    "Explanation",
    "Implementation",
    "OnlineSoftmax",
    "TokenMetrics",
    "entropy",
    "explain",
    "flax_attention",
    "hardmax",
    "linear_log_prob_and_entropy",
    "linear_sigmoid_binary_cross_entropy",
    "linear_softmax_cross_entropy",
    "linear_softmax_js_divergence",
    "linear_softmax_kl_divergence",
    "log1mexp",
    "log_prob_and_entropy",
    "log_sigmoid",
    "log_softmax",
    "logit",
    "logmeanexp",
    "logsumexp",
    "segment_log_softmax",
    "segment_logsumexp",
    "segment_softmax",
    "sigmoid",
    "sigmoid_binary_cross_entropy",
    "sigmoid_focal_loss",
    "silu",
    "softmax",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
    "softmax_focal_loss",
    "softmax_js_divergence",
    "softmax_kl_divergence",
    "softplus",
    "use_implementation",
]
