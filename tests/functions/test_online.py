"""`OnlineSoftmax`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import reference
from jaxact import OnlineSoftmax
from support import assert_close, assert_matches, in_float64, normal, uniform


def absorbed(chunks, **keywords):
    return functools.reduce(
        OnlineSoftmax.merge, [OnlineSoftmax.from_logits(c, **keywords) for c in chunks]
    )


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_merges_in_any_order(order):
    chunks = [normal(0, (4, 5)), normal(1, (4, 2)) + 50, jnp.full((4, 3), -jnp.inf)]
    state, whole = absorbed([chunks[i] for i in order]), jnp.concatenate(chunks, -1)
    assert_close(state.logsumexp(), in_float64(lambda x: reference.logsumexp(x, -1), whole))
    assert_close(state.normalize(whole), in_float64(reference.softmax, whole), ulps=48)


def test_every_route_and_another_axis(route):
    where = (uniform(1, (6, 3)) > 0.3).at[0].set(True)

    def online(x):
        halves = [
            OnlineSoftmax.from_logits(x[s], 0, where[s], implementation=route)
            for s in (slice(3), slice(3, 6))
        ]
        return halves[0].merge(halves[1]).normalize(x, 0, where)

    assert_matches(online, lambda x: reference.softmax(x, 0, where), normal(0, (6, 3)))


def test_blockwise_attention_in_a_scan():
    def blockwise(scores, values):
        def step(carry, block):
            before, output = carry
            after = before.merge(OnlineSoftmax.from_logits(block[0]))
            kept = after.rescale_factor(before)[:, None]
            return (after, kept * output + after.normalize(block[0]) @ block[1]), None

        return jax.lax.scan(step, (OnlineSoftmax.empty(4), jnp.zeros((4, 2))), (scores, values))[0][
            1
        ]

    def whole(scores, values):
        return jnp.einsum("bqk,bkd->qd", reference.softmax(scores, (0, 2)), values)

    assert_matches(blockwise, whole, normal(0, (3, 4, 5)), uniform(1, (3, 5, 2)), noise=32)


@pytest.mark.parametrize("x", [[0.0, -20.0, -21.0], [1.0, 1.0, 1.0]])
def test_confident_and_tied_rows_to_second_order(x):
    def derivatives(f):
        return lambda x: (f(x), jax.grad(f)(x), jax.hessian(f)(x))

    online = derivatives(lambda x: absorbed([x[:1], x[1:]]).logsumexp())
    assert_close(
        jax.jit(online)(jnp.array(x)),
        in_float64(derivatives(reference.logsumexp), np.array(x)),
        ulps=32,
        noise=4,
    )


def test_empty_and_overflowing_states():
    x = jnp.array([[-jnp.inf, -jnp.inf], [jnp.inf, 0], [0, jnp.nan]])
    state = absorbed([x[:, :1], x[:, 1:]]).merge(OnlineSoftmax.empty(3))
    np.testing.assert_array_equal(state.logsumexp(), [-np.inf, np.inf, np.nan])
    np.testing.assert_array_equal(state.normalize(x), [[0, 0], [np.nan] * 2, [np.nan] * 2])
    gradient = jax.grad(lambda x: absorbed([x[:1], x[1:]]).logsumexp())(x[0])
    np.testing.assert_array_equal(gradient, 0)


@pytest.mark.parametrize("offset", [0, -1e9, float(np.finfo("float32").min)])
def test_the_rescale_factor_is_exact_at_any_offset(offset):
    before = OnlineSoftmax.from_logits(jnp.full(3, offset))
    after = before.merge(OnlineSoftmax.from_logits(jnp.full(5, offset)))
    assert_close(after.rescale_factor(before), 3 / 8)
    assert after.rescale_factor(OnlineSoftmax.empty(())) == 0
    assert OnlineSoftmax.empty(()).rescale_factor(OnlineSoftmax.empty(())) == 0
