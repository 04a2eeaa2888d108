"""The fused linear functions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxact
import reference
from support import assert_close, assert_matches, f64, in_float64, integers, normal, uniform

HIDDEN, WEIGHTS = normal(0, (3, 7, 8), scale=1), normal(1, (8, 50), scale=0.7)
LABELS = integers(2, (3, 7), 50).at[0, :3].set(-100).at[1, 0].set(49)
UNUSED = np.setdiff1d(range(50), LABELS)[:5]
WHERE = jnp.arange(50) < 47
OPTIONS = {
    "bias": normal(3, (50,), scale=1),
    "token_weights": uniform(4, (3, 7), low=0.5),
    "class_weights": uniform(5, (50,), low=0.5),
    "label_smoothing": jnp.float32(0.1),
    "z_loss": jnp.float32(0.01),
    "temperature": uniform(6, (3, 7, 1), low=0.7, high=2),
    "soft_cap": jnp.float32(8),
}
loss = jaxact.linear_softmax_cross_entropy


def check(library, name, options, **settings):
    def function(library):
        return lambda h, w, options: getattr(library, name)(h, w, LABELS, **options, **settings)

    assert_matches(
        function(library), function(reference), HIDDEN, WEIGHTS, options, ulps=128, noise=32
    )


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("chunk_size", [2, (7, 16)])
@pytest.mark.one_in(5)
def test_every_option(reduction, chunk_size):
    check(
        jaxact,
        "linear_softmax_cross_entropy",
        OPTIONS,
        reduction=reduction,
        chunk_size=chunk_size,
        where=WHERE,
    )


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_every_route(api, reduction):
    check(api, "linear_softmax_cross_entropy", {}, reduction=reduction, chunk_size=11)


def test_log_prob_and_entropy(api):
    options = {name: OPTIONS[name] for name in ("bias", "temperature", "soft_cap")}
    check(
        api,
        "linear_log_prob_and_entropy",
        options,
        chunk_size=11,
        where=~np.isin(range(50), UNUSED),
    )


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.one_in(2)
def test_padding_may_hold_anything(reduction):
    def total(hidden, weights):
        return loss(hidden, weights, LABELS, reduction=reduction, chunk_size=4).sum()

    both = jax.jit(jax.value_and_grad(total, (0, 1)))
    poisoned = HIDDEN.at[0, :3].set(jnp.nan)
    assert_close(both(poisoned, WEIGHTS), both(HIDDEN, WEIGHTS), ulps=0)
    assert np.isfinite(jax.jvp(total, (poisoned, WEIGHTS), (poisoned, WEIGHTS))[1])


@pytest.mark.parametrize("tokens", [0, 5])
def test_the_mean_of_nothing_is_zero(tokens):
    def mean(weights):
        return loss(jnp.ones((tokens, 8)), weights, jnp.full(tokens, -1), reduction="mean")

    assert_close(jax.value_and_grad(mean)(WEIGHTS), (0, np.zeros(WEIGHTS.shape)))


def test_a_single_token_and_a_stray_label():
    assert_close(
        loss(HIDDEN[0, 0], WEIGHTS, 3), loss(HIDDEN[0], WEIGHTS, jnp.full(7, 3))[0], ulps=32
    )
    stray = jax.value_and_grad(lambda w: loss(HIDDEN[0, 0], w, 50, reduction="sum"))(WEIGHTS)
    assert_close(stray, (np.nan, np.zeros(WEIGHTS.shape)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.one_in(3)
def test_many_chunks_lose_no_accuracy(reduction, dtype):
    hidden, weights = normal(0, (1024, 8), dtype, 1), normal(1, (8, 16), dtype, 1)
    labels = integers(2, (1024,), 16)

    def gradient(library):
        function = functools.partial(
            library.linear_softmax_cross_entropy, reduction=reduction, chunk_size=2
        )
        return jax.grad(lambda weights, hidden: function(hidden, weights, labels).sum())

    found, true = (
        gradient(jaxact)(weights, hidden),
        in_float64(gradient(reference), weights, hidden),
    )
    assert found.dtype == dtype
    assert np.linalg.norm(f64(found) - true) < float(jnp.finfo(dtype).eps) / 2 * np.linalg.norm(
        true
    )


def compiled(reduction, tokens, tied=False):
    def total(hidden, weights, labels):
        weights = weights.T if tied else weights
        return loss(hidden, weights, labels, reduction=reduction, chunk_size=128).sum()

    weights = jax.ShapeDtypeStruct((8192, 16) if tied else (16, 8192), "float32")
    arguments = (
        jax.ShapeDtypeStruct((tokens, 16), "float32"),
        weights,
        jax.ShapeDtypeStruct((tokens,), "int32"),
    )
    return jax.jit(jax.value_and_grad(total, (0, 1))).lower(*arguments)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.one_in(3)
def test_never_holds_all_the_logits(reduction, tied):
    temporary = compiled(reduction, 8191, tied).compile().memory_analysis().temp_size_in_bytes
    assert temporary < 8191 * 8192 * 4 / 10


@pytest.mark.parametrize(("reduction", "products"), [("none", 4), ("sum", 3), ("mean", 3)])
def test_number_of_matrix_products(reduction, products):
    assert compiled(reduction, 1024).as_text().count("stablehlo.dot_general") == products


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_every_product_has_the_precision_asked_for(reduction):
    def total(hidden, weights):
        return loss(hidden, weights, LABELS, reduction=reduction, precision="high").sum()

    text = jax.jit(jax.grad(total, (0, 1))).lower(HIDDEN, WEIGHTS).as_text()
    assert text.count("precision = [HIGH, HIGH]") == text.count("stablehlo.dot_general") > 0
