"""Exact, fast softmax, sigmoid and log-sum-exp for JAX, and the losses built on them."""

from jaxact._binary_losses import sigmoid_binary_cross_entropy, sigmoid_focal_loss
from jaxact._cross_entropy import softmax_cross_entropy, softmax_cross_entropy_with_integer_labels
from jaxact._divergence import softmax_kl_divergence
from jaxact._entropy import entropy, log_prob_and_entropy
from jaxact._explain import Explanation, explain
from jaxact._hardmax import hardmax
from jaxact._linear import linear_log_prob_and_entropy, linear_softmax_cross_entropy
from jaxact._logsumexp import logsumexp
from jaxact._online import OnlineSoftmax
from jaxact._settings import Implementation, use_implementation
from jaxact._sigmoid import log1mexp, log_sigmoid, logit, sigmoid, softplus
from jaxact._softmax import log_softmax, softmax

__all__ = [
    "Explanation",
    "Implementation",
    "OnlineSoftmax",
    "entropy",
    "explain",
    "hardmax",
    "linear_log_prob_and_entropy",
    "linear_softmax_cross_entropy",
    "log1mexp",
    "log_prob_and_entropy",
    "log_sigmoid",
    "log_softmax",
    "logit",
    "logsumexp",
    "sigmoid",
    "sigmoid_binary_cross_entropy",
    "sigmoid_focal_loss",
    "softmax",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
    "softmax_kl_divergence",
    "softplus",
    "use_implementation",
]
