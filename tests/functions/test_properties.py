"""The textbook facts, and properties on seeded random inputs."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis.extra.numpy import arrays

import jaxact
import reference
from support import assert_close, in_float64, integers, normal

# Sixteenths, so that sums are exact; few shapes, so that few programs are compiled.
SIXTEENTHS = st.integers(-600, 600).map(lambda n: n / 16)
LOGITS = arrays("float32", (2, 7), elements=SIXTEENTHS)


def test_worked_examples(api):
    x = jnp.array([-0.5, 1.2, -0.1, 2.4])
    np.testing.assert_allclose(api.sigmoid(x), [0.378, 0.769, 0.475, 0.917], atol=5e-4)
    np.testing.assert_allclose(api.softmax(x), [0.038, 0.209, 0.057, 0.695], atol=5e-4)
    np.testing.assert_allclose(api.softmax(jnp.array([5.0, 2, -1, 3]))[0], 0.842, atol=5e-4)


@hypothesis.settings(max_examples=8)
@hypothesis.given(x=LOGITS, where=arrays(bool, (2, 7)))
def test_masked_softmax_matches_float64(api, x, where):
    where[:, 3] = True
    expected = in_float64(_masked_reference, x, where)
    assert_close(api.softmax(x, where=where), expected)


def _masked_reference(x, where):
    return reference.softmax(x, where=where)


@hypothesis.given(x=LOGITS, constant=st.integers(-(2**18), 2**18))
def test_adding_a_constant_changes_nothing(x, constant):
    for function in (jaxact.softmax, jaxact.log_softmax, jaxact.entropy):
        np.testing.assert_array_equal(function(x + constant), function(x))


@hypothesis.given(x=LOGITS)
def test_softmax_is_a_distribution_with_the_same_argmax(x):
    y = jaxact.softmax(x)
    assert_close(y.sum(-1), [1, 1])
    np.testing.assert_array_equal(y.argmax(-1), x.argmax(-1))


@hypothesis.given(x=st.integers(-1200, 32).map(lambda n: n / 16))
def test_logit_inverts_sigmoid(x):
    assert_close(jaxact.logit(jaxact.sigmoid(x)), x, ulps=32)


@hypothesis.given(a=SIXTEENTHS, b=SIXTEENTHS)
def test_two_class_softmax_is_the_sigmoid_of_the_difference(a, b):
    assert_close(jaxact.softmax(np.array([a, b]))[0], jaxact.sigmoid(a - b))


@hypothesis.given(x=arrays("float32", 7, elements=SIXTEENTHS, unique=True))
def test_softmax_tends_to_hardmax(x):
    np.testing.assert_array_equal(jaxact.softmax(x, temperature=1e-4), jaxact.hardmax(x))


@hypothesis.given(x=LOGITS, target=LOGITS)
def test_divergence_is_cross_entropy_less_entropy(x, target):
    divergence = jaxact.softmax_kl_divergence(x, target)
    assert (divergence >= 0).all()
    cross_entropy = jaxact.softmax_cross_entropy(x, jaxact.softmax(target))
    assert_close(divergence + jaxact.entropy(target), cross_entropy, ulps=64)


def test_the_gradient_is_prediction_minus_label(api):
    x, labels = normal(0, (5, 3), scale=1), integers(1, (3,), 5)
    one_hot = jax.nn.one_hot(labels, 5, axis=0)
    for loss, y in [
        (api.softmax_cross_entropy, one_hot),
        (api.softmax_cross_entropy_with_integer_labels, labels),
    ]:
        gradient = jax.grad(lambda x, loss=loss, y=y: loss(x, y, axis=0).sum())(x)
        assert_close(gradient, jaxact.softmax(x, axis=0) - one_hot)
