"""Where `softmax_focal_loss` and `logmeanexp` keep what the usual compositions lose."""

from math import exp, inf, log, nan

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxact
from support import assert_close, f64, normal, quick_jit, tuned, uniform


@pytest.mark.parametrize("gamma", [0.0, 0.5, 2.0])
def test_the_focal_loss_at_its_limits(gamma):
    x = jnp.array([[20, 0], [200, 0], [-3e38, 0], [-inf, 0], [nan, 0], [0, 0]])
    labels = jnp.array([0, 0, 0, 0, -1, 2])

    @quick_jit
    def step(x, gamma):
        loss, pullback = jax.vjp(
            lambda x, g: jaxact.softmax_focal_loss(x, labels, gamma=g), x, gamma
        )
        return loss, *pullback(jnp.ones(6))

    loss, dx, d_gamma = step(x, jnp.full(6, gamma))
    easy = exp(-20 * (1 + gamma))
    assert_close(loss, [easy, 0, 3e38, inf, 0, nan])
    assert_close(dx[:, 0], [-(1 + gamma) * easy, 0, -1, -1, 0, 0])
    assert_close(d_gamma, [-20 * easy, 0, 0, 0, 0, 0])


def test_the_default_gamma_is_two():
    x, labels = normal(0, (4, 5)).at[0, 0].set(-3e38), jnp.arange(4)

    def step(**gamma):
        return jax.value_and_grad(lambda x: jaxact.softmax_focal_loss(x, labels, **gamma).min())(x)

    assert_close(step(), step(gamma=2.0))


@pytest.mark.parametrize("size", [1e-20, 1e-4, 1.0])
def test_the_mean_of_small_exponents(api, size):
    x, where = uniform(0, (3, 1500)) * size, uniform(1, (3, 1500)) > 0.2
    expected = np.log1p(np.mean(np.expm1(f64(x)), 1, where=np.asarray(where)))
    # In parts, so that the sums move from one maximum to another.
    with tuned(whole_elements=512, part_elements=512):
        assert_close(api.logmeanexp(x, 1, where), expected, ulps=16)


def test_the_mean_without_a_mask(api):
    assert_close(api.logmeanexp(jnp.log(jnp.array([[1.0, 2.0], [3.0, 6.0]]))), log(3))
    assert jaxact.logmeanexp(np.zeros((1, 0)), 1).tolist() == [-inf]


def test_the_mean_counts_minus_infinity_but_not_a_masked_entry(api):
    x = jnp.array([[0, -inf, nan], [-inf, -inf, 0], [1, 2, 3], [0, inf, 0], [nan, 0, 0]])
    where = jnp.array([[1, 1, 0], [1, 1, 0], [0, 0, 0], [1, 1, 1], [1, 1, 1]])
    value, pullback = jax.vjp(lambda x: api.logmeanexp(x, 1, where, keepdims=True), x)
    assert_close(value, [[log(0.5)], [-inf], [-inf], [inf], [nan]])
    assert_close(pullback(jnp.ones((5, 1)))[0][:3], [[1, 0, 0], [0] * 3, [0] * 3])
