"""Programs that work with jax.nn and optax work with jaxact."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding, use_abstract_mesh
from jax.sharding import PartitionSpec as P

import jaxact
from jaxact_kernels.xla import inside_pallas
from support import assert_close, normal, uniform

X, LABELS, WEIGHTS = normal(0, (4, 3)), jnp.array([0, 1, 2, 1]), normal(1, (3, 3))
MASK, ONE_PER_ROW = uniform(2, (4, 3)) > 0.2, uniform(3, (4,), low=0.5)
label_loss = jaxact.softmax_cross_entropy_with_integer_labels


class ArrayLike:
    def __init__(self, value):
        self.value = value

    def __jax_array__(self):
        return self.value


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Parameter:
    """A pytree with `__jax_array__`, as flax.nnx.Param is."""

    value: jax.Array

    def __jax_array__(self):
        return self.value


CALLS = {
    "softmax": lambda w: jaxact.softmax(w(X), where=w(MASK), temperature=w(ONE_PER_ROW)),
    "logsumexp": lambda w: jaxact.logsumexp(w(X), -1, w(X * X)),
    "sigmoid": lambda w: jaxact.sigmoid(w(X)),
    "label_loss": lambda w: label_loss(w(X), w(LABELS), class_weights=w(ONE_PER_ROW[:3])),
    "dense_loss": lambda w: jaxact.softmax_cross_entropy(w(X), w(X)),
    "binary_loss": lambda w: jaxact.sigmoid_binary_cross_entropy(w(X), w(MASK), pos_weight=w(X)),
    "head": lambda w: jaxact.linear_softmax_cross_entropy(
        w(X), w(WEIGHTS), w(LABELS), bias=w(X[0])
    ),
    "online": lambda w: jaxact.OnlineSoftmax.from_logits(w(X)).normalize(w(X)),
}


@pytest.mark.parametrize("wrap", [ArrayLike, Parameter, lambda array: array.tolist()])
@pytest.mark.parametrize("name", CALLS)
def test_array_likes_in_every_argument(name, wrap):
    assert_close(CALLS[name](wrap), CALLS[name](lambda array: array), ulps=0)


@pytest.mark.parametrize("function", [jaxact.softmax, jaxact.sigmoid])
def test_a_list_is_one_argument(function):
    (call,) = jax.make_jaxpr(lambda: function([0.5] * 100))().eqns[-1:]
    assert [each.aval.shape for each in call.invars] == [(100,)]


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_an_integer_mask_beside_complex_input(name):
    z, function = X + 1j * normal(1, (4, 3)), getattr(jaxact, name)
    np.testing.assert_array_equal(function(z, where=MASK.astype(int)), function(z, where=MASK))


def test_wide_integer_labels_do_not_widen_a_loss():
    with jax.enable_x64(True):
        labels = np.eye(3, dtype="int64")[LABELS]
        for loss in (jaxact.softmax_cross_entropy, jaxact.sigmoid_binary_cross_entropy):
            assert loss(X, labels).dtype == "float32"


@pytest.mark.parametrize(
    "function",
    [
        jaxact.softmax,
        jaxact.log_softmax,
        jaxact.logsumexp,
        jaxact.hardmax,
        jaxact.softplus,
        lambda x: jaxact.softmax_cross_entropy(x, x[:1]),
        lambda x: jaxact.softmax_kl_divergence(x[:1], x),
        lambda x: label_loss(x, jnp.ones(x.shape[0], int), where=x > -4, label_smoothing=0.1),
    ],
)
@pytest.mark.one_in(3)
def test_export_with_symbolic_rows_and_classes(function):
    step = jax.jit(jax.value_and_grad(lambda x: jnp.sum(function(x) ** 2)))
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, classes"), "float32")
    assert_close(jax.export.export(step)(shape).call(X), step(X), ulps=32, noise=16)


def test_debug_nans_without_jit():
    with jax.debug_nans(True), jax.disable_jit():
        assert jaxact.logsumexp(1.0) == 1
        assert np.isfinite(jax.grad(lambda x: label_loss(x, LABELS, z_loss=0.1).sum())(X)).all()
        assert np.isfinite(jaxact.softmax(X, temperature=2.0)).all()
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jaxact.softmax(np.array([np.inf, 0]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _, w: x @ jaxact.softmax(w),
        lambda x, _, w: x @ jaxact.sigmoid(w),
        lambda x, _, w: x @ jaxact.logsumexp(w, -1, keepdims=True),
        lambda x, labels, w: jaxact.linear_softmax_cross_entropy(x, w, labels),
    ],
)
def test_a_reduced_partition_spec_passes_through(function):
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])

    def total(weights, x, labels):
        return jnp.sum(function(x, labels, weights) ** 2)

    def accumulated(weights, x, labels):
        partial = jax.grad(total)(jax.reshard(weights, P(reduced={"data"})), x, labels)
        assert jax.typeof(partial).sharding.spec.unreduced == {"data"}
        return jax.reshard(partial, P())

    expected = jax.grad(total)(WEIGHTS, X, LABELS)
    with jax.set_mesh(mesh):
        found = jax.jit(accumulated)(np.asarray(WEIGHTS), *jax.device_put((X, LABELS), P("data")))
    assert_close(found, expected, noise=16)


def test_a_mesh_axis_that_the_head_does_not_use():
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu")[:4])
    hidden, weights = X.astype("bfloat16"), np.asarray(WEIGHTS.astype("bfloat16"))

    def total(weights, hidden):
        return jaxact.linear_softmax_cross_entropy(hidden, weights, np.asarray(LABELS)).sum()

    found = jax.jit(jax.grad(total))(
        weights, jax.device_put(hidden, NamedSharding(mesh, P("data")))
    )
    assert_close(found, jax.grad(total)(weights, hidden), noise=2**16)


def test_a_fresh_state_beside_a_sharded_one():
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    state = jaxact.OnlineSoftmax.from_logits(jax.device_put(X, NamedSharding(mesh, P("data"))))
    merged = jaxact.OnlineSoftmax.empty(4).merge(state)
    assert_close(merged.logsumexp(), jaxact.logsumexp(X, -1))


@pytest.mark.skipif(not inside_pallas.IS_SUPPORTED, reason="needs a later JAX")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "function",
    [
        jaxact.sigmoid,
        jaxact.softplus,
        jaxact.softmax,
        jaxact.log_softmax,
        lambda x: x - jaxact.logsumexp(x, -1, keepdims=True),
    ],
)
def test_inside_the_callers_own_tpu_kernel(function, dtype):
    x = normal(0, (16, 128), dtype)

    def body(source, target):
        target[...] = function(source[...])

    assert_close(pl.pallas_call(body, x, interpret=True)(x), function(x), ulps=32, noise=8)
    device = AbstractDevice("TPU v6 lite", 1, "tpu")
    with use_abstract_mesh(
        AbstractMesh((1,), ("x",), (AxisType.Explicit,), abstract_device=device)
    ):
        kernel = jax.jit(pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, dtype)))
        exported = jax.export.export(kernel, platforms=["tpu"])(
            jax.ShapeDtypeStruct(x.shape, dtype)
        )
    assert "tpu_custom_call" in exported.mlir_module()


def test_the_advice_for_a_class_mask_works():
    x, labels, where = jnp.ones((2, 3, 4)), jnp.zeros((2, 4), int), np.ones(3, bool)
    with pytest.raises(ValueError, match=r"`where\[None, :, None\]`"):
        label_loss(x, labels, 1, where)
    assert label_loss(x, labels, 1, where[None, :, None]).shape == (2, 4)


def test_axis_name_with_several_class_axes_is_refused():
    with pytest.raises(ValueError, match="takes one class axis"):
        jax.vmap(lambda x: label_loss(x, 0, (0, 1), axis_name="i"), axis_name="i")(
            jnp.ones((2, 2, 2))
        )
