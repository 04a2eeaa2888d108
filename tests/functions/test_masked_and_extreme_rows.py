"""Rows that models really make: masked with the lowest float, padded with void labels, or cold."""

from math import exp, inf, log, nan

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxact
import reference
from support import assert_close, assert_matches, in_float64, integers, normal, uniform

T, F = True, False
MIN = float(np.finfo("float32").min)
label_loss = jaxact.softmax_cross_entropy_with_integer_labels


def array(values):
    return jnp.array(values, "float32")


def gradient_on_two_shards(function, x):
    mesh = jax.make_mesh((2,), ("classes",), devices=jax.devices("cpu")[:2])
    x = jax.device_put(x, NamedSharding(mesh, PartitionSpec(None, "classes")))
    return jax.jit(jax.grad(lambda x: function(x).sum()))(x)


def test_a_shard_that_holds_only_the_lowest_float():
    x, p = array([[1, 2, MIN, MIN]]), 1 / (1 + exp(1))
    entropy = gradient_on_two_shards(jaxact.entropy, x)
    assert_close(entropy, [[p * (1 - p), -p * (1 - p), 0, 0]])
    smoothed = gradient_on_two_shards(lambda x: label_loss(x, 0, label_smoothing=0.1), x)
    assert_close(smoothed, [[p - 0.925, 1 - p - 0.025, -0.025, -0.025]])


def test_a_light_shard_that_holds_the_maximum():
    x = jnp.concatenate([array([0]), jnp.full(3999, -inf), jnp.full(4000, -0.125)])[None]
    found = gradient_on_two_shards(lambda x: jaxact.logsumexp(x, -1), x)
    assert_close(found, in_float64(reference.softmax, x))


def test_a_top_class_that_does_not_dominate(api):
    a, b = array([0, -2, -3]), array([1e-12, 0.4, 0.6])
    found = jax.grad(lambda a: api.logsumexp(a, b=b))(a)
    assert_close(found, in_float64(jax.grad(lambda a, b: reference.logsumexp(a, b=b)), a, b))


def test_a_confident_target(api):
    found = jax.grad(lambda target: api.softmax_kl_divergence(array([0, 0]), target))(
        array([20, 0])
    )
    assert_close(found, [20 * exp(-20), -20 * exp(-20)])


def test_opposed_infinities(api):
    b = array([[-1, 2], [1, 2], [-1, -2]])
    found = api.logsumexp(jnp.full((3, 2), inf), -1, b, return_sign=True)
    assert_close(found, ([nan, inf, inf], [nan, 1, -1]))


def test_a_void_label_can_be_masked_afterwards(api):
    x, labels = normal(0, (3, 4)), np.array([1, 255, 3], "uint8")
    loss = api.softmax_cross_entropy_with_integer_labels
    afterwards = jax.value_and_grad(lambda x: loss(x, labels).mean(where=labels != 255))(x)
    ignored = jax.value_and_grad(lambda x: loss(x, labels, ignore_index=255).sum() / 2)(x)
    padded = jax.value_and_grad(lambda x: loss(x, np.array([1, -1, 3])).sum() / 2)(x)
    assert_close((afterwards, ignored), (padded, padded), ulps=0)


def test_ignore_index_in_every_function_of_labels():
    hidden, weights, labels = normal(0, (3, 2)), normal(1, (2, 4)), np.array([1, 0, 3])
    for function, arguments in [
        (label_loss, [hidden @ weights]),
        (jaxact.log_prob_and_entropy, [hidden @ weights]),
        (jaxact.linear_softmax_cross_entropy, [hidden, weights]),
        (jaxact.linear_log_prob_and_entropy, [hidden, weights]),
    ]:
        expected = function(*arguments, np.array([1, -1, 3]))
        assert_close(function(*arguments, labels, ignore_index=0), expected, ulps=0)


def test_a_removed_example_is_padding_whatever_its_label():
    x, nothing = array([[1, 2, 3, 4]]), np.zeros((1, 4), bool)
    assert label_loss(x, [255], where=nothing) == label_loss(x, [255], where=[F]) == 0
    split = jax.pmap(lambda x, w: label_loss(x, [255], where=w, axis_name="i"), "i")
    np.testing.assert_array_equal(split(x.reshape(2, 1, 2), nothing.reshape(2, 1, 2)), 0)
    for reduction in ("none", "mean"):

        def head(label, reduction=reduction):
            return jaxact.linear_softmax_cross_entropy(
                x.reshape(2, 2),
                x[:, :3].repeat(2, 0),
                [0, label],
                token_weights=[2, 0],
                reduction=reduction,
            )

        assert_close(head(255), head(-1), ulps=0)


def test_a_masked_action_is_impossible(api):
    x, where = array([[5, 4, 0, -3]]), np.array([[T, T, F, F]])

    def both(function):
        outputs, pullback = jax.vjp(function, x)
        return outputs, pullback(jax.tree.map(jnp.ones_like, outputs))

    masked = both(lambda x: api.log_prob_and_entropy(x, [3], where=where))
    assert_close(masked, both(lambda x: api.log_prob_and_entropy(jnp.where(where, x, -inf), [3])))
    np.testing.assert_allclose(masked[0], [[-inf], [0.582203]], rtol=1e-6)
    fused = api.linear_log_prob_and_entropy(jnp.ones((1, 1)), x, [3], where=where[0])
    assert_close(fused, masked[0])


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_masked_column_of_the_head_may_hold_anything(reduction):
    def gradients(filler):
        def loss(hidden, weights, bias):
            return jaxact.linear_softmax_cross_entropy(
                hidden, weights, [0, 1], bias=bias, where=[T, T, F], reduction=reduction
            ).sum()

        weights, bias = normal(1, (4, 3)).at[:, 2].set(filler), array([0, 1, filler])
        return jax.value_and_grad(loss, (0, 1, 2))(normal(0, (2, 4), scale=0.3), weights, bias)

    assert_close(gradients(nan), gradients(0), ulps=0)


def test_a_cold_capped_row_agrees_with_itself(api, route):
    x = normal(0, (8 if "interpret" in route else 2000, 3))

    def loss(x):
        options = {"soft_cap": 30.0, "temperature": 1e-6}
        return api.softmax_cross_entropy_with_integer_labels(x, x.argmax(-1), **options).sum()

    assert_close(jax.value_and_grad(loss)(x), (0, np.zeros(x.shape)))
    tied = api.log_prob_and_entropy(x[:, [0, 0]], 0, soft_cap=30.0, temperature=1e-6)
    assert_close(tied, (np.full(len(x), -log(2)), np.full(len(x), log(2))))


def test_a_finite_loss_does_not_overflow_on_the_way(api):
    loss = api.softmax_cross_entropy_with_integer_labels
    x = array([1, 2, MIN, MIN])
    assert_close(loss(x, 1, label_smoothing=0.1), -0.05 * MIN)
    assert_close(loss(x, 1, label_smoothing=0.1, temperature=0.25), -0.2 * MIN)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 3e38},
        {"temperature": 2e-38},
        {"soft_cap": 3e38},
        {"soft_cap": 2e-38},
        {"soft_cap": 1e30, "temperature": 1e-30, "z_loss": 0.0},
        {"label_smoothing": 1.0, "z_loss": 1e30},
    ],
    ids=str,
)
def test_options_at_the_ends_of_their_range(options):
    x, labels, where = array([[1, 20, 3, 0]]), np.array([1]), np.array([[T, T, T, F]])
    ours, true = (
        lambda x, library=library: library.softmax_cross_entropy_with_integer_labels(
            x, labels, where=where, **options
        ).sum()
        for library in (jaxact, reference)
    )
    np.testing.assert_allclose(ours(x), in_float64(true, x), rtol=1e-6, atol=1e-30)
    found = jax.grad(lambda x, o: label_loss(x, labels, where=where, **o).sum(), (0, 1))(x, options)
    assert not any(np.isnan(leaf).any() for leaf in jax.tree.leaves(found))


@pytest.mark.parametrize("options", [{}, {"soft_cap": 4.0, "label_smoothing": 0.25}], ids=str)
@pytest.mark.one_in(3)
def test_logits_that_many_labels_share(api, options):
    labels = integers(1, (3, 4), 7).at[:, 0].set(-1).at[0, 1].set(-1)
    where = (uniform(2, (1, 4, 7)) > 0.2).at[..., 0].set(True)

    def broadcast(library):
        loss = library.softmax_cross_entropy_with_integer_labels
        return lambda x: loss(x[None], labels, where=where, **options)

    def mapped(x):
        loss = api.softmax_cross_entropy_with_integer_labels
        return jax.vmap(lambda labels: loss(x, labels, where=where[0], **options))(labels)

    for function in (broadcast(api), mapped):
        assert_matches(function, broadcast(reference), normal(0, (4, 7)), noise=16)


@pytest.mark.parametrize("name", ["softmax_cross_entropy", "softmax_kl_divergence"])
def test_all_pairs_of_rows(api, name):
    x, other = normal(0, (1, 5, 6)), uniform(1, (4, 1, 6))
    assert_matches(getattr(api, name), getattr(reference, name), x, other, noise=16)


def test_shared_logits_are_reduced_once():
    x, labels = jnp.zeros((30, 64)), jnp.zeros((16, 30), int)
    for function in [
        lambda x: jax.vmap(label_loss, (None, 0))(x, labels),
        lambda x: label_loss(x[None], labels),
        lambda x: jaxact.softmax_cross_entropy(x[None], jnp.ones((16, 1, 64))),
        lambda x: jax.vmap(jaxact.softmax_cross_entropy, (None, 0))(x, jnp.ones((16, 30, 64))),
        lambda x: jax.vmap(jax.vmap(jaxact.softmax_cross_entropy), (None, 0))(
            x, jnp.ones((16, 30, 64))
        ),
    ]:
        records = jaxact.explain(jax.value_and_grad(lambda x, f=function: f(x).sum()), x)
        assert max(np.prod(record.shape) for record in records) == x.size


def test_shared_logits_with_an_impossible_class():
    x, labels = array([[0, -inf]]), array([[1, 0], [0.5, 0.5]])
    assert_close(jaxact.softmax_cross_entropy(x, labels), [0, inf])
