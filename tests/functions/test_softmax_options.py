"""Greedy rows, sinks, soft caps and result dtypes."""

from math import inf, log, nan

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxact
import reference
from support import assert_close, assert_matches, in_float64, normal, quick_jit, with_gradients

ROWS = jnp.array(
    [
        [3.0, 1.0, 3.0, -inf],
        [1e-30, 0.0, -1e-30, -3e38],
        [-3e38, 3e38, 0.0, 2.9e38],
        [500.0, 501.0, 0.0, 0.0],  # which a cap of 2 would round to a tie
        [-inf] * 4,
        [0.5, 1.0, -1.0, 2.0],
    ]
)
TEMPERATURES = jnp.array([0.0] * 5 + [0.7])[:, None]
GREEDY = np.array([[0.5, 0, 0.5, 0], [1, 0, 0, 0], [0, 1, 0, 0], [0, 1, 0, 0], [0] * 4])


def split_classes(x):
    mesh = jax.make_mesh((2,), ("classes",), devices=jax.devices("cpu")[:2])
    return jax.device_put(x, NamedSharding(mesh, PartitionSpec(None, "classes")))


def check_greedy(function, name, x):
    def apply(function, x, temperature, cap):
        return function(x, temperature=temperature, soft_cap=cap)

    def step(*arguments):
        def total(*arguments):
            y = apply(function, *arguments)
            return jnp.sum(jnp.sin(jnp.where(y > -inf, y, 0.0))), y

        gradients = jax.grad(total, range(3), has_aux=True)
        ones = jax.tree.map(jnp.ones_like, arguments)
        return jax.jvp(gradients, arguments, (ones[0] + jnp.tanh(arguments[0]), *ones[1:]))

    arguments = x, np.asarray(TEMPERATURES), np.full((6, 1), 2.0, "float32")
    (gradients, y), changes = jax.device_get(quick_jit(step)(*arguments))
    with np.errstate(divide="ignore"):
        assert_close(y[:5], GREEDY if name == "softmax" else np.log(GREEDY), ulps=1)
    ordinary = in_float64(lambda *a: apply(getattr(reference, name), *a), *arguments)
    assert_close(y[5], ordinary[5])
    for derivative in jax.tree.leaves((gradients, changes)):
        np.testing.assert_array_equal(derivative[:5], 0)
        assert (derivative[5] != 0).all()


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_greedy_rows_beside_ordinary_ones(api, name):
    check_greedy(getattr(api, name), name, ROWS)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_greedy_rows_with_sharded_classes(name):
    check_greedy(getattr(jaxact, name), name, split_classes(ROWS))


def test_a_greedy_sampler_draws_the_best_token_of_a_long_row(api):
    logits = normal(0, (3, 3000), "bfloat16").at[:, 1234].set(99).at[2, 7].set(nan)
    log_p = jax.jit(lambda t: api.log_softmax(logits, temperature=t))(0.0)
    np.testing.assert_array_equal(jax.random.categorical(jax.random.key(0), log_p[:2]), 1234)
    assert np.isnan(log_p[2]).all()


@pytest.mark.parametrize("place", [jnp.asarray, split_classes])
def test_sinks_at_their_limits(api, place):
    x = np.array([[0.0, 0.0]] * 5 + [[-inf, -inf], [20.0, 0.0], [1.0, 0.0]], "float32")
    sink = np.array([-inf, 0.0, 1e30, inf, nan, 0.0, 0.0, 1.0], "float32")
    temperature = np.array([1.0] * 7 + [0.0], "float32")
    y, pullback = jax.vjp(
        lambda x, s: api.softmax(x, sink=s, temperature=temperature), place(x), sink
    )
    dx, d_sink = jax.device_get(pullback(place(np.array([[1.0, 0.0]] * 8, "float32"))))
    tail = np.exp(-20.0)
    expected = [[0.5] * 2, [1 / 3] * 2, [0, 0], [nan] * 2, [nan] * 2, [0, 0], [1, tail], [0.5, 0]]
    assert_close(y, expected)
    assert_close(dx[:, 0], [0.25, 2 / 9, 0, nan, nan, 0, 2 * tail, 0])
    assert_close(d_sink, [0, -1 / 9, 0, nan, nan, 0, -tail, 0])


@pytest.mark.parametrize("place", [jnp.asarray, split_classes])
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "entropy", "softmax_kl_divergence"])
def test_the_slope_of_a_saturated_cap_keeps_its_digits(name, place):
    x = np.array([[24.0, -1.0, 0.5, -20.0]], "float32")
    others = [x[:, ::-1] / 8] * ("divergence" in name)

    def gradient(library):
        function = getattr(library, name)
        return jax.grad(lambda x: (function(x, *others, soft_cap=2.0) ** 2).sum())

    assert_close(quick_jit(gradient(jaxact))(place(x)), in_float64(gradient(reference), x), ulps=64)


@pytest.mark.parametrize(("given", "wanted"), [("bfloat16", "float32"), ("float32", "bfloat16")])
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_the_result_is_rounded_once_to_its_dtype(api, name, given, wanted):
    x = normal(0, (3, 300), given)
    y, (dx,) = quick_jit(with_gradients(lambda x: getattr(api, name)(x, -1, dtype=wanted)))(x)
    true_y, (true_dx,) = in_float64(with_gradients(lambda x: getattr(reference, name)(x, -1)), x)
    assert (y.dtype, dx.dtype) == (wanted, given)
    assert_close(y, true_y, ulps=32)
    # The gradient of softmax comes from its rounded output.
    assert_close(
        dx, true_dx, ulps=32, noise=2**16 if (name, wanted) == ("softmax", "bfloat16") else 8
    )


def test_dtypes_that_no_kernel_writes():
    x = jnp.array([0.0, log(3)])
    assert jaxact.softmax(x, dtype=jnp.float8_e4m3fn).tolist() == [0.25, 0.75]
    with jax.enable_x64(True):
        wide = jaxact.log_softmax(x, dtype="float64")
        assert_close(wide, reference.log_softmax(x.astype("float64")))
        assert wide.dtype == "float64"
        assert jaxact.softmax(wide, dtype="bfloat16").tolist() == [0.25, 0.75]


def test_one_hot_labels_give_the_integer_loss_with_every_option():
    x, labels = normal(0, (3, 5)).at[0, 1].set(-inf), jnp.array([0, 4, 2])
    options = {"label_smoothing": 0.1, "z_loss": 0.01, "temperature": 0.5, "soft_cap": 4.0}
    options["class_weights"] = jnp.arange(1.0, 6.0)
    sets = jnp.eye(5)[jnp.stack([labels, labels[::-1]])]
    assert_matches(
        lambda x: jaxact.softmax_cross_entropy(x, sets, **options),
        lambda x: reference.softmax_cross_entropy_with_integer_labels(
            x, sets.argmax(-1), **options
        ),
        x,
    )
