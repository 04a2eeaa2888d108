"""The sigmoid family and its losses."""

from math import exp, inf, log, nan

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxact
import reference
from jaxact_benchmarks.truth import ELEMENTWISE, ulp_error
from support import DTYPES, assert_close, assert_matches, f64, in_float64, normal, uniform

bce, focal = jaxact.sigmoid_binary_cross_entropy, jaxact.sigmoid_focal_loss


def every_value(dtype):
    values = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
    # Most hardware reads a float32 subnormal as 0.
    return values[~((f64(values) != 0) & (np.abs(f64(values)) < np.finfo("float32").tiny))]


def float32_values():
    rng = np.random.default_rng(0)
    spread = np.exp(rng.uniform(-80, 5, 2**16)) * rng.choice([-1, 1], 2**16)
    parts = [spread, rng.uniform(-90, 90, 2**16), rng.uniform(-1, 2, 2**17), 1 - spread**2]
    return np.concatenate(parts).astype("float32")


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_values_and_slopes_within_their_ulp(name, dtype):
    x = float32_values() if dtype == "float32" else every_value(dtype)
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(getattr(jaxact, name))))(x)
    true_value, true_slope = ELEMENTWISE[name](f64(x))
    limit, defined = 4 if dtype == "float32" else 1, ~np.isnan(true_value)
    assert ulp_error(value, true_value).max() <= limit
    small = getattr(jaxact, name)(x[::97])  # spelled differently on a CPU
    assert ulp_error(small, true_value[::97]).max() <= limit
    if name == "silu" and dtype == "float32":  # its slope crosses zero, at -1.28
        crossing = np.abs(x + 1.28) < 0.5
        np.testing.assert_allclose(slope[crossing], true_slope[crossing], rtol=0, atol=2**-24)
        defined &= ~crossing
    assert ulp_error(slope[defined], true_slope[defined]).max() <= limit


@pytest.mark.parametrize("mode", [jax.jacrev, jax.jacfwd])
@pytest.mark.parametrize("x", [-60.0, -20.0, 1e-9, 20.0, 60.0])
def test_curvature_in_both_tails(x, mode):
    slope = exp(-abs(x)) / (1 + exp(-abs(x))) ** 2
    for function, expected in [
        (jaxact.softplus, slope),
        (jaxact.log_sigmoid, -slope),
        (jaxact.sigmoid, -slope * np.tanh(x / 2)),
        (jaxact.silu, slope * (2 - x * np.tanh(x / 2))),
        (lambda x: bce(x, 0.25), slope),
        (lambda x: jaxact.log1mexp(jnp.abs(x)), -exp(-abs(x)) / np.expm1(-abs(x)) ** 2),
    ]:
        assert_close(mode(jax.grad(function))(x), expected, ulps=16)


@pytest.mark.parametrize("x", [-50.0, 50.0])
@pytest.mark.parametrize("y", [0.0, 1.0])
def test_focal_curvature_in_both_tails(x, y):
    def curvature(loss):
        return jax.grad(jax.grad(lambda x: loss(x, y, gamma=0.5)))

    expected = in_float64(curvature(reference.sigmoid_focal_loss), np.float32(x))
    np.testing.assert_allclose(curvature(focal)(x), expected, rtol=1e-4, atol=1e-15)


@pytest.mark.parametrize("dtype", DTYPES)
def test_losses_match_float64(dtype):
    x, y, where = normal(0, (6, 20), dtype, scale=5), uniform(1, (6, 20)), uniform(2, (6, 20)) > 0.2
    for name, options in [
        ("sigmoid_binary_cross_entropy", {}),
        ("sigmoid_binary_cross_entropy", {"pos_weight": uniform(3, (20,), high=5)}),
        ("sigmoid_focal_loss", {}),
        ("sigmoid_focal_loss", {"alpha": jnp.float32(0.25), "gamma": jnp.float32(0.5)}),
    ]:

        def loss(library, name=name):
            return lambda x, y, given: getattr(library, name)(x, y, where=where, **given)

        assert_matches(loss(jaxact), loss(reference), x, y, options, ulps=16)


@pytest.mark.usefixtures("lenient")
def test_losses_match_optax():
    x, y = normal(0, (6, 20)), uniform(1, (6, 20))
    assert_matches(bce, optax.sigmoid_binary_cross_entropy, x, y)
    assert_matches(
        lambda x, y: focal(x, y, alpha=0.3, gamma=3),
        lambda x, y: optax.sigmoid_focal_loss(x, y, alpha=0.3, gamma=3),
        x,
        y,
    )


def test_many_short_rows():
    x, y, weight = normal(0, (500, 10)), uniform(1, (500, 10)), uniform(2, (10,), high=5)
    assert_matches(
        lambda x: bce(x, y, pos_weight=weight),
        lambda x: reference.sigmoid_binary_cross_entropy(x, f64(y), f64(weight)),
        x,
        ulps=16,
    )


def test_labels_are_not_rounded():
    assert_close(
        bce(jnp.bfloat16(10), jnp.float32(0.999)),
        (1 - float(np.float32(0.999))) * 10 + np.log1p(exp(-10)),
    )
    assert_close(focal(jnp.bfloat16(200), 0.75), 3.125)


@pytest.mark.parametrize("loss", [bce, focal, lambda x, y: focal(x, y, gamma=0.5, alpha=0.5) * 2])
def test_infinite_logits(loss):
    x, y = jnp.array([inf, -inf, inf, -inf, 200, nan]), jnp.array([1.0, 0, 0, 1, 1, 1])
    assert_close(
        jax.vmap(jax.value_and_grad(loss))(x, y), ([0, 0, inf, inf, 0, nan], [0, 0, 1, -1, 0, nan])
    )


def test_focal_loss_with_gamma_zero_is_cross_entropy():
    x = jnp.array([-200, -1, 0, 30, 200, inf])
    assert_close(focal(x, 1, gamma=0), bce(x, 1))


def test_gradient_near_zero():
    assert_close(jax.grad(bce)(1e-9, 0.5), 2.5e-10)


@pytest.mark.parametrize("loss", [bce, focal])
def test_missing_labels(loss):
    x, y = jnp.array([nan, inf, 0]), jnp.array([1, nan, 1])

    def masked(x, y):
        return loss(x, y, where=jnp.array([False, False, True]))

    value, tangent = jax.jvp(masked, (x, y), (x, y))
    gradients = jax.grad(lambda *a: masked(*a).sum(), (0, 1))(x, y)
    np.testing.assert_array_equal([each[:2] for each in (value, tangent, *gradients)], 0)
    assert_close(value[2], log(2) / (1 if loss is bce else 4))
