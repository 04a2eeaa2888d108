"""Inputs that jax.nn and optax get wrong, and the edges of the row functions, on every route."""

from math import exp, inf, log, log1p, nan

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxact
import reference
from support import assert_close, f64, in_float64, merges_in_a_tree, normal

T, F = True, False


def array(values, dtype="float32"):
    return jnp.array(values, dtype)


def value_and_gradient(function, *arguments):
    """The outputs, and the gradient of their sum in the first argument."""

    def both(x, *others):
        outputs, pullback = jax.vjp(lambda x: function(x, *others), x)
        return outputs, pullback(jax.tree.map(jnp.ones_like, outputs))[0]

    return jax.jit(both)(*arguments)


def test_results_near_zero(api):
    assert_close(api.logsumexp(array([0, -20])), log1p(exp(-20)))
    assert_close(api.log_softmax(array([20, 0])), [-log1p(exp(-20)), -20])
    assert_close(api.logsumexp(array([0, -20]), b=array([1, -2])), log1p(-2 * exp(-20)))


CONFIDENT = {
    "softmax": lambda lib, x: lib.softmax(x)[0],
    "log_softmax": lambda lib, x: lib.log_softmax(x)[0],
    "label_loss": lambda lib, x: lib.softmax_cross_entropy_with_integer_labels(x, jnp.int32(0)),
    "dense_loss": lambda lib, x: lib.softmax_cross_entropy(x, np.array([1, 0, 0])),
    "entropy": lambda lib, x: lib.entropy(x),
    "kl": lambda lib, x: lib.softmax_kl_divergence(x, jnp.array([19, 0, 1], x.dtype)),
    "kl_target": lambda lib, x: lib.softmax_kl_divergence(jnp.array([19, 0, 1], x.dtype), x),
}


@pytest.mark.parametrize("name", CONFIDENT)
def test_confident_rows_keep_their_digits(api, name):
    x = array([18, 0.5, -1])
    found = jax.jit(jax.value_and_grad(lambda x: CONFIDENT[name](api, x)))(x)
    assert_close(
        found, in_float64(jax.value_and_grad(lambda x: CONFIDENT[name](reference, x)), x), ulps=64
    )


@pytest.mark.parametrize("name", [*CONFIDENT, "logsumexp"])
@pytest.mark.one_in(3)
def test_confident_rows_in_forward_mode_and_second_order(name):
    function = CONFIDENT.get(name, lambda lib, x: lib.logsumexp(x))
    x = array([17, 0.5, -1])

    def derivatives(lib):
        def f(x):
            return function(lib, x)

        return lambda x: (jax.jacfwd(f)(x), jax.hessian(f)(x), jax.jacrev(jax.grad(f))(x))

    assert_close(
        jax.jit(derivatives(jaxact))(x), in_float64(derivatives(reference), x), ulps=128, noise=8
    )


def test_large_common_offset(api):
    loss = api.softmax_cross_entropy_with_integer_labels
    assert_close(loss(array([20, 17], "bfloat16"), 0), log1p(exp(-3)))
    assert_close(value_and_gradient(loss, array([1e8, 1e8]), 0), (log(2), [-0.5, 0.5]))


def test_close_distributions_have_a_small_accurate_divergence(api):
    x = normal(0, (2, 50), scale=1.0)
    near = x + 1e-2 * normal(1, (2, 50), scale=1.0)
    assert_close(
        api.softmax_kl_divergence(x, near),
        in_float64(reference.softmax_kl_divergence, x, near),
        ulps=200,
    )
    np.testing.assert_array_equal(api.softmax_kl_divergence(x, x), 0)


def test_narrow_floats_are_rounded_once(api):
    assert_close(api.softmax(array([0.25, -64.5], "bfloat16")), [1, exp(-64.75)])
    assert_close(api.logsumexp(jnp.zeros(65536, "float16")), log(65536))


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "uint8", "int32", "bool"])
def test_small_floats_and_integers(dtype):
    assert_close(jaxact.softmax(array([0, 1], dtype)), [1 / (1 + exp(1)), 1 / (1 + exp(-1))])


def test_minus_infinity_saturates_in_a_dtype_without_it():
    x = array([400, -400, 0], "float8_e4m3fn")
    assert jaxact.log_softmax(x, where=array([T, T, F], bool)).tolist() == [0, -448, -448]
    assert jaxact.logsumexp(x, where=False).item() == -448


def test_zero_weight_on_an_impossible_class(api):
    x = array([[0, -inf], [0, -inf]])
    loss = value_and_gradient(api.softmax_cross_entropy, x, array([[1, 0], [0, 1]]))
    assert_close(loss, ([0, inf], [[0, 0], [1, -1]]))
    labels = jnp.array([0, 1])
    smoothed = api.softmax_cross_entropy_with_integer_labels(x, labels, label_smoothing=0.5)
    assert_close(smoothed, [0, inf])


def test_impossible_paths(api):
    def nested(x):
        return api.logsumexp(jnp.stack([api.logsumexp(x[:2]), x[2]]))

    assert_close(value_and_gradient(nested, array([-inf, -inf, 0])), (0, [0, 0, 1]))


def test_padding_and_stray_labels(api):
    x = array([[1, 2, 9], [nan, inf, 0], [1, 2, 3], [1, 2, 3], [0, 0, nan]])
    where = array([[T, T, F], [T, T, T], [T, T, T], [F, F, F], [T, T, F]], bool)
    labels = jnp.array([2, -100, 3, 0, 1])
    expected = [[0, 0, 0], [0, 0, 0], [0, 0, 0], [0, 0, 0], [0.5, -0.5, 0]]
    found = value_and_gradient(
        lambda x: api.softmax_cross_entropy_with_integer_labels(x, labels, where=where), x
    )
    assert_close(found, ([0, 0, nan, 0, log(2)], expected))
    both = api.log_prob_and_entropy(x, labels, where=where, soft_cap=30.0)
    log_prob, entropy = [-inf, 0, nan, 0, -log(2)], [0.58267, 0, nan, 0, log(2)]
    np.testing.assert_allclose(both, (log_prob, entropy), rtol=1e-4)


def test_padding_reaches_no_option_gradient():
    x, labels = array([[1, 2, 3], [nan, inf, 0]]), jnp.array([0, -1])
    options = {
        "label_smoothing": 0.1,
        "z_loss": 0.1,
        "temperature": 2.0,
        "soft_cap": 5.0,
        "class_weights": array([1, 2, 3]),
    }

    def total(options, rows):
        return jaxact.softmax_cross_entropy_with_integer_labels(
            x[:rows], labels[:rows], **options
        ).sum()

    assert_close(jax.grad(total)(options, 2), jax.grad(total)(options, 1))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint32"])
def test_labels_of_any_integer_dtype(dtype):
    labels = np.array([5, np.iinfo(dtype).max], dtype)
    loss = jaxact.softmax_cross_entropy_with_integer_labels(jnp.zeros((2, 200)), labels)
    assert_close(loss, [log(200), log(200) if dtype == "int8" else nan])


def test_mask_of_higher_rank(api):
    expected = np.exp([[1, 2, 3]]) / np.exp([1, 2, 3]).sum()
    assert_close(api.softmax(array([1, 2, 3]), where=jnp.ones((1, 3), bool)), expected)


def test_extreme_and_zero_weights(api):
    assert_close(jax.grad(lambda b: api.logsumexp(array([0, 0]), b=b))(array([1, 0])), [1, 1])
    wide = value_and_gradient(lambda a: api.logsumexp(a, b=array([1e-30, 1e30])), array([0, -110]))
    assert_close(wide, (log(1e30) - 110, [1e-60 * exp(110), 1]), ulps=64)
    assert_close(api.logsumexp(array([[inf, 1], [1, 2]]), 1, b=array([[0, 1], [0, 0]])), [1, -inf])


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp", "entropy"])
@pytest.mark.parametrize("shape", [(2,), (64, 64), (16, 4096)])
def test_a_callers_multiply_does_not_fuse_with_the_shift(name, shape):
    x = jnp.zeros(shape).at[..., 0].set(1e10)

    def function(x):
        return getattr(jaxact, name)(x, -1)

    fused, gradient = value_and_gradient(lambda x: function(0.3 * x), x)
    assert_close(fused, function(0.3 * x))
    assert np.isfinite(gradient).all()


EDGES = {
    "softmax": (lambda lib, x, w: lib.softmax(x, where=w), 0),
    "log_softmax": (lambda lib, x, w: lib.log_softmax(x, where=w), -inf),
    "logsumexp": (lambda lib, x, w: lib.logsumexp(x, -1, where=w), -inf),
    "entropy": (lambda lib, x, w: lib.entropy(x, where=w), 0),
    "kl": (lambda lib, x, w: lib.softmax_kl_divergence(x, 2 * x, where=w), 0),
}


@pytest.mark.parametrize("name", EDGES)
def test_empty_poisoned_and_overflowing_rows(api, name):
    function, empty = EDGES[name]
    x = array([[1, 2, 3, 4], [-inf] * 4, [1, nan, 2, inf], [1, nan, 2, 0], [1, inf, 2, 0]])
    where = array([[F] * 4, [T] * 4, [T, F, T, F], [T] * 4, [T] * 4], bool)
    value, gradient = value_and_gradient(lambda x: function(api, x, where), x)
    np.testing.assert_array_equal(value[:2], empty)
    np.testing.assert_array_equal(gradient[:2], 0)
    clean = value_and_gradient(lambda x: function(jaxact, x, where[2]), array([1, 0, 2, 0]))
    assert_close(value[2], clean[0])
    np.testing.assert_allclose(gradient[2], clean[1], atol=1e-6)
    np.testing.assert_array_equal(value[3], nan)
    np.testing.assert_array_equal(value[4], inf if name == "logsumexp" else nan)
    assert np.isnan(gradient[3:]).all()


@pytest.mark.parametrize("width", [3, 100, 5000])
@pytest.mark.parametrize("name", EDGES)
def test_edge_rows_without_a_mask(name, width):
    function, empty = EDGES[name]
    x = (
        normal(0, (64, width))
        .at[0]
        .set(-inf)
        .at[1, 1]
        .set(nan)
        .at[2, -1]
        .set(inf)
        .at[3, 1:]
        .set(-inf)
    )
    value = function(jaxact, x, None)
    np.testing.assert_array_equal(value[0], empty)
    np.testing.assert_array_equal(value[1], nan)
    np.testing.assert_array_equal(value[2], inf if name == "logsumexp" else nan)
    assert not np.isnan(value[3:]).any()


@pytest.mark.parametrize("name", EDGES)
def test_masked_tangents_reach_nothing(name):
    x, where = array([1, nan, 2]), array([T, F, T], bool)

    def tangent(middle):
        return jax.jvp(lambda x: EDGES[name][0](jaxact, x, where), (x,), (array([1, middle, 3]),))[
            1
        ]

    assert np.isfinite(tangent(nan)).all()
    np.testing.assert_array_equal(tangent(nan), tangent(0))


@pytest.mark.parametrize("shape", [(0, 5), (3, 0)])
@pytest.mark.parametrize("name", EDGES)
def test_empty_arrays(name, shape):
    function, empty = EDGES[name]
    value, gradient = value_and_gradient(lambda x: function(jaxact, x, None), jnp.zeros(shape))
    assert value.shape in (shape, shape[:1])
    assert gradient.shape == shape
    np.testing.assert_array_equal(value, empty)


def test_soft_cap_revives_nothing(api):
    x, where = array([[0, -inf, 5, 0]]), array([[T, T, F, T]], bool)
    loss = api.softmax_cross_entropy_with_integer_labels(
        x, jnp.array([0]), where=where, soft_cap=1.0, label_smoothing=0.2
    )
    assert_close(loss, [log(2)])


def test_the_lowest_float_as_a_mask(api):
    low = float(np.finfo("float32").min)
    x = array([[0, low, 0], [low, low, low]])
    assert_close(api.softmax(x, temperature=0.5), [[0.5, 0, 0.5], [1 / 3] * 3])
    assert_close(
        value_and_gradient(lambda x: api.entropy(x, temperature=0.5), x)[0], [log(2), log(3)]
    )


def test_hardmax():
    x = array([[1, 3, 3], [9, 2, 1], [-inf] * 3, [1, nan, 0], [0, inf, 1]])
    expected = [[0, 1, 0], [1, 0, 0], [0, 0, 0], [nan] * 3, [0, 1, 0]]
    np.testing.assert_array_equal(jaxact.hardmax(x), expected)
    np.testing.assert_array_equal(jaxact.hardmax(x[1], where=array([F, T, T], bool)), [0, 1, 0])
    np.testing.assert_array_equal(jaxact.hardmax(array([[0, 1], [1, 1]]), None), [[0, 1], [0, 0]])
    np.testing.assert_array_equal(jax.grad(lambda x: jaxact.hardmax(x)[0])(x[1]), 0)


@pytest.mark.parametrize("rows", [2, 512])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.one_in(3)
def test_every_pass_sees_the_same_rounding_of_a_callers_logits(api, route, rows, dtype):
    """XLA may skip a rounding to 16 bits for one reader of a value and not for another."""
    x = normal(0, (rows if route == "xla" else 2, 20), dtype, scale=3000)

    def loss(x):
        return api.softmax_cross_entropy_with_integer_labels(x, 0), api.log_softmax(x)

    fused = jax.jit(lambda x: value_and_gradient(loss, 0.3 * x))(x)
    assert_close(fused, value_and_gradient(loss, 0.3 * x), noise=8)


def test_an_offset_in_softmaxs_cotangent_changes_nothing(api):
    """Thirds do not sum to 1 in bfloat16, which must not let the offset through."""
    _, pullback = jax.vjp(api.softmax, jnp.zeros(3, "bfloat16"))
    np.testing.assert_allclose(f64(*pullback(jnp.full(3, 64, "bfloat16"))), 0, atol=1e-5)


@merges_in_a_tree
def test_the_temperature_gradient_of_a_divergence_on_one_long_row():
    x, target, temperature = normal(0, (1, 17411)), normal(1, (1, 17411)), jnp.full((1, 1), 1.3)

    def gradient(library):
        return jax.grad(lambda t, *both: library.softmax_kl_divergence(*both, temperature=t).sum())

    expected = in_float64(gradient(reference), temperature, x, target)
    assert_close(jax.jit(gradient(jaxact))(temperature, x, target), expected, ulps=16)
