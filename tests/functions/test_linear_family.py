"""The head's metrics, its tiles and its precision; the distillation heads and the sigmoid one."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxact
import reference
from support import assert_close, assert_matches, in_float64, integers, normal, uniform

HIDDEN, WEIGHTS = normal(0, (3, 7, 8), scale=1), normal(1, (8, 50), scale=0.7)
TEACHER = normal(2, (3, 7, 5), scale=1), normal(3, (5, 50), scale=1)
LABELS = integers(4, (3, 7), 47).at[0, :3].set(-100)
WHERE, BIAS = jnp.arange(50) < 47, normal(5, (50,), scale=1)
TOKEN_WEIGHTS = uniform(6, (3, 7), low=0.5)
loss, sigmoid_loss = jaxact.linear_softmax_cross_entropy, jaxact.linear_sigmoid_binary_cross_entropy


def positives(count):
    listed = np.random.default_rng(count).permuted(np.tile(np.arange(-5, 50), (3, 7, 1)), axis=-1)
    return jnp.asarray(listed[..., :count], "int32")


def true_metrics(x, token_weights, class_weights):
    options = {"where": WHERE, "temperature": 2.0, "label_smoothing": 0.25}
    kept, masked = LABELS >= 0, jnp.where(WHERE, x, -jnp.inf)
    return (
        reference.softmax_cross_entropy_with_integer_labels(
            x, LABELS, class_weights=class_weights, **options
        ),
        kept * reference.logsumexp(masked / 2, -1),
        kept * masked.argmax(-1),
        kept * token_weights * class_weights[LABELS],
    )


@pytest.mark.parametrize("form", ["mean", "none", "unfused"])
@pytest.mark.one_in(3)
def test_metrics(form):
    # Classes 3 and 40 tie, in different tiles, and a masked class would beat them.
    weights, bias = WEIGHTS.at[:, (3, 40)].set(0), BIAS.at[3].set(4).at[40].set(4).at[48].set(99)
    class_weights = uniform(7, (50,), low=0.5)
    options = {"temperature": 2.0, "label_smoothing": 0.25, "z_loss": 0.125}

    def function(return_aux, hidden):
        shared = options | {"class_weights": class_weights, "return_aux": return_aux}
        if form == "unfused":
            unfused = jaxact.softmax_cross_entropy_with_integer_labels
            x = hidden @ weights + bias[None, None]
            return unfused(x, LABELS, where=WHERE[None, None], **shared)
        shared |= {"bias": bias, "token_weights": TOKEN_WEIGHTS, "where": WHERE}
        chunk_size = (8, 16) if form == "none" else 8
        return loss(hidden, weights, LABELS, reduction=form, chunk_size=chunk_size, **shared)

    def total(hidden):
        losses, metrics = function(True, hidden)
        return losses.sum() + metrics.logsumexp.sum() + metrics.cross_entropy.sum(), metrics

    gradient, metrics = jax.jit(jax.grad(total, has_aux=True))(HIDDEN)
    token_weights = jnp.ones((3, 7)) if form == "unfused" else TOKEN_WEIGHTS
    x = HIDDEN @ weights + bias[None, None]
    *values, prediction, weight = in_float64(true_metrics, x, token_weights, class_weights)
    assert 3 < (prediction == 3).sum() < 18
    np.testing.assert_array_equal(metrics.prediction, prediction)
    assert_close((*metrics[:2], metrics.weight), (*values, weight), ulps=32)
    assert_close(gradient, jax.grad(lambda h: function(False, h).sum())(HIDDEN), noise=8)


def test_metrics_on_every_route_and_under_vmap(api):
    def step(hidden, labels):
        def mean(hidden):
            settings = {"reduction": "mean", "return_aux": True}
            return api.linear_softmax_cross_entropy(hidden, WEIGHTS, labels, **settings)

        return jax.grad(mean, has_aux=True)(hidden)[1].prediction

    expected = np.where(LABELS >= 0, np.argmax(HIDDEN @ WEIGHTS, -1), 0)
    np.testing.assert_array_equal(jax.jit(jax.vmap(step))(HIDDEN, LABELS), expected)


def check(library, name, arguments, options, **settings):
    def function(library):
        return lambda floats, options: getattr(library, name)(*floats, **options, **settings)

    assert_matches(function(library), function(reference), arguments, options, ulps=256, noise=64)


@pytest.mark.parametrize(("kind", "reduction"), [("kl", "mean"), ("js", "none")])
@pytest.mark.one_in(2)
def test_distillation_with_every_option(kind, reduction):
    options = {"bias": BIAS, "target_bias": BIAS[::-1], "token_weights": TOKEN_WEIGHTS}
    options |= {"temperature": jnp.float32(1.5), "soft_cap": jnp.float32(8)}
    options |= {"beta": jnp.float32(0.25)} if kind == "js" else {}
    name, settings = f"linear_softmax_{kind}_divergence", {"chunk_size": 4, "where": WHERE}
    check(jaxact, name, (HIDDEN, WEIGHTS, *TEACHER), options, reduction=reduction, **settings)


def test_distillation_on_every_route(api):
    check(api, "linear_softmax_kl_divergence", (HIDDEN, WEIGHTS, *TEACHER), {}, reduction="sum")


@pytest.mark.parametrize("kind", ["kl", "js"])
def test_a_divergence_keeps_its_digits_near_zero(kind):
    # These products are exact, and the logits differ by about a thousandth.
    hidden, weights = jnp.eye(8), jnp.round(WEIGHTS * 64) / 64
    arguments = hidden, weights, hidden, weights + jnp.round(WEIGHTS[::-1] * 4) / 4096
    name = f"linear_softmax_{kind}_divergence"
    true = in_float64(getattr(reference, name), *arguments)
    assert true.max() < 1e-6
    np.testing.assert_allclose(getattr(jaxact, name)(*arguments), true, rtol=2e-3)


@pytest.mark.parametrize(
    ("count", "reduction", "chunk_size"),
    [(2, "none", (4, 16)), (12, "mean", (7, 16)), (0, "sum", None)],
)
@pytest.mark.one_in(2)
def test_the_sigmoid_head(count, reduction, chunk_size):
    options = {"bias": BIAS if count else jnp.float32(-2), "token_weights": TOKEN_WEIGHTS}
    options["pos_weight"] = uniform(7, (50,), low=0.5) if count == 2 else jnp.float32(3)
    settings = {"labels": positives(count), "reduction": reduction, "chunk_size": chunk_size}
    name = "linear_sigmoid_binary_cross_entropy"
    check(jaxact, name, (HIDDEN, WEIGHTS), options, where=WHERE, **settings)


def test_confident_positives_keep_their_digits():
    found = sigmoid_loss(60 * jnp.eye(3), jnp.eye(3), jnp.arange(3)[:, None], bias=-30.0)
    assert_close(found, np.full(3, 3 * np.exp(-30)))


def test_a_positive_past_the_last_class_gives_nan_and_no_gradient():
    def losses(weights):
        return sigmoid_loss(HIDDEN[0, :3], weights, [[50], [50], [-1]], token_weights=[1, 0, 0])

    value, pullback = jax.vjp(losses, WEIGHTS)
    assert_close((value, *pullback(jnp.ones(3))), ([np.nan, 0, 0], np.zeros(WEIGHTS.shape)))


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize(
    ("function", "others"),
    [(jaxact.linear_softmax_js_divergence, TEACHER), (sigmoid_loss, [positives(2)])],
)
def test_a_token_without_weight_may_hold_anything(function, others, reduction):
    settings = {"token_weights": TOKEN_WEIGHTS.at[0, :3].set(0), "reduction": reduction}
    step = jax.jit(jax.value_and_grad(lambda *a: function(*a, *others, **settings).sum(), (0, 1)))
    assert_close(step(HIDDEN.at[0, :3].set(jnp.nan), WEIGHTS), step(HIDDEN, WEIGHTS), ulps=0)


def lowered(function, *shapes, dtype="float32", wrap=lambda f: f, trained=(0, 1)):
    """Value and gradient of a function of matrices with these shapes."""
    step = jax.value_and_grad(wrap(lambda *a: jax.tree.leaves(function(*a))[0].sum()), trained)
    return jax.jit(step).lower(*(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))


def temporary_bytes(*arguments, **keywords):
    return lowered(*arguments, **keywords).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    ("reduction", "trained", "products"),
    [("mean", (0, 1), 4), ("mean", (2, 3), 4), ("mean", (0, 1, 2, 3), 6), ("none", (0, 1), 6)],
)
def test_a_side_that_is_not_trained_costs_no_backward_product(reduction, trained, products):
    function = functools.partial(
        jaxact.linear_softmax_kl_divergence, reduction=reduction, chunk_size=8
    )
    text = (
        lowered(function, (32, 4), (4, 50), (32, 6), (6, 50), trained=trained).compile().as_text()
    )
    assert len(re.findall(r" dot\(", text)) == products


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_memory_does_not_grow_with_the_vocabulary(dtype):
    if dtype == "bfloat16" and jax.__version_info__ < (0, 11):
        pytest.skip("this XLA converts all the weights to float32 on a CPU")
    function = functools.partial(loss, labels=np.zeros(512, int), chunk_size=(128, 512))
    small, large = (
        temporary_bytes(function, (512, 64), (64, n), dtype=dtype) for n in (2048, 65536)
    )
    assert large < 1.05 * small


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_no_checkpoint_policy_keeps_the_logits(reduction):
    function = functools.partial(
        loss, labels=np.zeros(4096, int), reduction=reduction, chunk_size=128
    )
    measure = functools.partial(temporary_bytes, function, (4096, 16), (16, 4096))
    policies = jax.checkpoint_policies.dots_saveable, jax.checkpoint_policies.everything_saveable
    plain = measure()
    for policy in policies:
        assert measure(wrap=functools.partial(jax.checkpoint, policy=policy)) < 1.2 * plain


@pytest.mark.parametrize(
    ("context", "precision", "is_rounded"),
    [
        (None, None, True),
        ("highest", None, False),
        ("highest", "default", True),
        (None, "high", False),
    ],
)
def test_the_precision_in_effect_decides_whether_gradients_are_rounded(
    context, precision, is_rounded
):
    def function(hidden, weights):
        with jax.default_matmul_precision(context):
            return loss(hidden, weights, np.zeros(9, int), precision=precision)

    text = lowered(function, (9, 4), (4, 50), dtype="bfloat16").as_text()
    assert ("9x50xbf16" in text) == is_rounded
    assert ("precision = [HIGH" in text) != is_rounded


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sigmoid_loss(HIDDEN, WEIGHTS, LABELS), r"labels\[..., None\]"),
        (lambda: loss(HIDDEN, WEIGHTS, LABELS, chunk_size=(4, 0)), "a pair of them"),
        (lambda: jaxact.softmax_js_divergence(BIAS, BIAS, beta=1.0), "above 0 and below 1"),
        (
            lambda: jaxact.linear_softmax_kl_divergence(HIDDEN, WEIGHTS[:, :9], *TEACHER),
            "same tokens and classes",
        ),
        (
            lambda: jaxact.linear_softmax_kl_divergence(
                HIDDEN, WEIGHTS, *TEACHER, chunk_size=(4, 4)
            ),
            "needs whole rows",
        ),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
