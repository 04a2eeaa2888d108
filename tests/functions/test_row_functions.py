"""Values and gradients of the row functions on every route, against float64 and the peers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxact
import reference
from row_cases import CASES, bound, inputs
from support import (
    DTYPES,
    EPS,
    assert_close,
    assert_matches,
    f64,
    in_float64,
    integers,
    merges_in_a_tree,
    normal,
    uniform,
)


def check(name, library, shape, dtype="float32"):
    data, arguments = inputs(name, shape, dtype)
    # The gradient of softmax comes from its rounded output.
    noise = float(jnp.finfo(dtype).eps) / EPS / 2 if name.startswith("softmax") else 0
    assert_matches(
        bound(name, library, data), bound(name, reference, data), *arguments, noise=24 + noise
    )


@pytest.mark.parametrize("name", CASES)
@pytest.mark.one_in(3)
def test_matches_float64(api, route, name):
    inputs = [((2, 2, 300), "float32"), ((3, 1100), "bfloat16")]
    # The interpreters are slow, and their own tests take every case in float32.
    for shape, dtype in inputs[1:] if "interpret" in route else inputs:
        check(name, api, shape, dtype)


@pytest.mark.parametrize("name", ["softmax+options", "log_softmax", "label_loss"])
def test_float16(api, name):
    check(name, api, (3, 1000), "float16")


@pytest.mark.parametrize("width", [3, 10, 20, 100, 251])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_many_short_rows(name, width):
    check(name, jaxact, (4200 // width, width))


@pytest.mark.parametrize("axis", [0, (0, 2), None])
def test_large_inputs_on_any_axes(axis):
    assert_matches(
        lambda x: jaxact.log_softmax(x, axis),
        lambda x: reference.log_softmax(x, axis),
        normal(0, (43, 5, 21)),
        noise=24,
    )


@pytest.mark.parametrize("name", CASES)
@pytest.mark.one_in(3)
def test_float64_stays_float64(name):
    data, arguments = inputs(name, (3, 50))
    value = in_float64(bound(name, jaxact, data), *arguments)
    assert_close(value, in_float64(bound(name, reference, data), *arguments), ulps=500)
    assert all(leaf.dtype == np.float64 for leaf in jax.tree.leaves(value))


@pytest.mark.parametrize("axis", [0, (0, 2), None])
@pytest.mark.parametrize("name", ["softmax", "logsumexp"])
def test_any_axes(api, name, axis):
    where = (uniform(0, (4, 1, 5)) > 0.3).at[0].set(True)
    assert_matches(
        lambda x: getattr(api, name)(x, axis, where=where),
        lambda x: getattr(reference, name)(x, axis, where=where),
        normal(1, (4, 3, 5)),
    )


@pytest.mark.parametrize("mask_shape", [(2, 1, 3, 131), (1, 2, 1, 131), (131,), (2, 2, 3, 1)])
def test_broadcast_masks(api, mask_shape):
    x, where = normal(0, (2, 2, 3, 131)), uniform(1, mask_shape) > 0.3
    expected = np.nan_to_num(in_float64(lambda x: reference.softmax(x, where=where), x))
    assert_close(api.softmax(x, where=where), expected, ulps=32)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_shapes_and_dtypes(self):
        for dtype in DTYPES:
            x, labels = normal(0, (2, 3, 7), dtype), integers(1, (2, 3), 7)
            for function in (jaxact.softmax, jaxact.log_softmax, jaxact.hardmax, jaxact.sigmoid):
                chex.assert_trees_all_equal_shapes_and_dtypes(self.variant(function)(x), x)
            total = self.variant(jaxact.logsumexp)(x)
            chex.assert_shape(total, ())
            chex.assert_type(total, x.dtype)
            losses = [
                self.variant(jaxact.softmax_cross_entropy_with_integer_labels)(x, labels),
                self.variant(jaxact.softmax_cross_entropy)(
                    x, jax.nn.one_hot(labels, 7, dtype=dtype)
                ),
                self.variant(jaxact.softmax_kl_divergence)(x, -x),
                self.variant(jaxact.entropy)(x),
            ]
            chex.assert_shape(losses, (2, 3))
            chex.assert_type(losses, jnp.float32)


@pytest.mark.usefixtures("lenient")
class TestPeers:
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("shape", [(10,), (7, 1000)])
    @pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
    @merges_in_a_tree
    def test_as_close_to_float64_as_jax_nn(self, name, shape, dtype):
        x = normal(0, shape, dtype)
        ours, theirs = getattr(jaxact, name)(x, -1), getattr(jax.nn, name)(x, -1)
        chex.assert_trees_all_equal_shapes_and_dtypes(ours, theirs)
        true = in_float64(lambda x: getattr(reference, name)(x, -1), x)
        ours_error, their_error = (np.linalg.norm(f64(each) - true) for each in (ours, theirs))
        assert ours_error <= their_error + float(jnp.finfo(dtype).eps) * np.linalg.norm(true)

    @pytest.mark.parametrize("axis", [-1, 0, (0, 2), (2, 1)])
    def test_optax_integer_labels(self, axis):
        x = normal(0, (3, 4, 5))
        rows = x.sum(axis).shape
        labels = integers(1, rows, x.size // np.prod(rows))
        name = "softmax_cross_entropy_with_integer_labels"
        assert_matches(
            lambda x: getattr(jaxact, name)(x, labels, axis),
            lambda x: getattr(optax, name)(x, labels, axis),
            x,
        )

    @pytest.mark.parametrize("axis", [-1, 1, (0, 2)])
    def test_optax_dense_labels(self, axis):
        assert_matches(
            lambda x, y: jaxact.softmax_cross_entropy(x, y, axis),
            lambda x, y: optax.softmax_cross_entropy(x, y, axis),
            normal(0, (3, 4, 5)),
            uniform(1, (3, 4, 5)),
        )

    def test_a_mask_without_the_class_axis_masks_examples(self):
        x, labels, where = normal(0, (3, 3)), jnp.array([2, 0, 1]), jnp.array([True, False, True])
        for name, y in [
            ("softmax_cross_entropy_with_integer_labels", labels),
            ("softmax_cross_entropy", jnp.eye(3)[labels]),
        ]:
            plain = getattr(optax, name)(x, y)
            assert_close(getattr(jaxact, name)(x, y, where=where), plain * where, ulps=64)

    def test_signed_weights(self):
        a, b = normal(0, (6, 9), scale=1.0), normal(1, (6, 9))
        ours, theirs = (f(a, 1, b, return_sign=True) for f in (jaxact.logsumexp, jax.nn.logsumexp))
        chex.assert_trees_all_close(ours, theirs, rtol=2e-5)
        np.testing.assert_array_equal(jnp.isnan(jaxact.logsumexp(a, 1, b)), theirs[1] < 0)
        assert_matches(
            lambda a, b: jaxact.logsumexp(a, 1, b, return_sign=True)[0],
            lambda a, b: reference.logsumexp(a, 1, b),
            a,
            b,
            ulps=200,
        )

    @pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp", "sigmoid", "softplus"])
    def test_complex(self, name):
        z = normal(0, (2, 5)) + 1j * normal(1, (2, 5))
        chex.assert_trees_all_close(getattr(jaxact, name)(z), getattr(jax.nn, name)(z), rtol=1e-5)

    @pytest.mark.parametrize("name", ["softmax", "log_softmax"])
    def test_complex_with_a_temperature(self, name):
        z = normal(0, (2, 5)) + 1j * normal(1, (2, 5))
        found = getattr(jaxact, name)(z, temperature=4.0)
        chex.assert_trees_all_close(found, getattr(jax.nn, name)(z / 4), rtol=1e-5)
