"""What an editor infers. `make lint` has pyright check this file; it is never run."""

from typing import assert_type

from jax import Array

import jaxact


def results(x: Array) -> None:
    assert_type(jaxact.softmax(x), Array)
    assert_type(jaxact.log_softmax(x), Array)
    assert_type(jaxact.logsumexp(x), Array)
    assert_type(jaxact.logmeanexp(x), Array)
    assert_type(jaxact.hardmax(x), Array)
    assert_type(jaxact.sigmoid(x), Array)
    assert_type(jaxact.log_sigmoid(x), Array)
    assert_type(jaxact.softplus(x), Array)
    assert_type(jaxact.silu(x), Array)
    assert_type(jaxact.logit(x), Array)
    assert_type(jaxact.log1mexp(x), Array)
    assert_type(jaxact.entropy(x), Array)
    assert_type(jaxact.softmax_cross_entropy(x, x), Array)
    assert_type(jaxact.softmax_cross_entropy_with_integer_labels(x, x), Array)
    assert_type(jaxact.softmax_focal_loss(x, x), Array)
    assert_type(jaxact.sigmoid_binary_cross_entropy(x, x), Array)
    assert_type(jaxact.sigmoid_focal_loss(x, x), Array)
    assert_type(jaxact.softmax_kl_divergence(x, x), Array)
    assert_type(jaxact.softmax_js_divergence(x, x), Array)
    assert_type(jaxact.flax_attention(x, x, x), Array)
    assert_type(jaxact.linear_softmax_cross_entropy(x, x, x), Array)
    assert_type(jaxact.linear_sigmoid_binary_cross_entropy(x, x, x), Array)
    assert_type(jaxact.linear_softmax_kl_divergence(x, x, x, x), Array)
    assert_type(jaxact.linear_softmax_js_divergence(x, x, x, x), Array)
    assert_type(jaxact.segment_softmax(x, x, 2), Array)
    assert_type(jaxact.segment_log_softmax(x, x, 2), Array)
    assert_type(jaxact.segment_logsumexp(x, x, 2), Array)
    assert_type(jaxact.logsumexp(x, return_sign=True), tuple[Array, Array])
    assert_type(jaxact.log_prob_and_entropy(x, x), tuple[Array, Array])
    assert_type(jaxact.linear_log_prob_and_entropy(x, x, x), tuple[Array, Array])
    assert_type(jaxact.linear_softmax_cross_entropy(x, x, x, return_aux=True)[1].weight, Array)
    state = jaxact.OnlineSoftmax.from_logits(x).merge(jaxact.OnlineSoftmax.empty(3))
    assert_type(state.logsumexp(), Array)
    assert_type(state.normalize(x), Array)
    assert_type(state.rescale_factor(state), Array)
