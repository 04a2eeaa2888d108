"""What editors, debuggers and profilers see."""

import importlib.metadata
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jaxact
from row_cases import CASES, bound, inputs
from support import needs_nnx

pytestmark = pytest.mark.usefixtures("lenient")
X = jax.ShapeDtypeStruct((3, 8), jnp.float32)


def test_the_version_is_the_installed_one():
    assert jaxact.__version__ == importlib.metadata.version("jaxact")


@pytest.mark.parametrize("name", CASES)
def test_a_jaxpr_shows_the_public_name(name):
    data, arguments = inputs(name, (3, 5))
    (call,) = jax.make_jaxpr(bound(name, jaxact, data))(*arguments).eqns
    assert call.params["name"] in jaxact.__all__
    assert set(re.findall(r"operation=(\w+)", str(call))) == {call.params["name"]}


def names(*arguments, **keywords):
    return [(each.name, each.shape) for each in jaxact.explain(*arguments, **keywords)]


def test_explain_takes_keywords():
    where = jax.ShapeDtypeStruct((2, 1, 8), bool)
    (record,) = jaxact.explain(jaxact.softmax, X, axis=1, where=where, implementation="xla")
    assert (record.shape, record.route) == ((2, 3, 8), "xla")


def test_explain_takes_linen_and_equinox_modules():
    key = jax.random.key(0)
    layer = nn.MultiHeadAttention(2, attention_fn=jaxact.flax_attention)
    variables = jax.eval_shape(layer.init, key, X)
    assert names(layer.apply, variables, X, deterministic=True) == [("softmax", (2, 3, 3))]
    model = eqx.nn.Sequential([eqx.nn.Dropout(0.5), eqx.nn.Lambda(jaxact.log_softmax)])
    assert names(model, X, key=key) == [("log_softmax", (3, 8))]
    assert names(lambda m, x: m(x, key=key), model, X) == [("log_softmax", (3, 8))]


@needs_nnx
def test_explain_takes_an_nnx_module_and_leaves_it_unchanged():
    from flax import nnx

    settings = {"dropout_rate": 0.5, "decode": False, "deterministic": False}
    layer = nnx.MultiHeadAttention(
        2, 8, attention_fn=jaxact.flax_attention, rngs=nnx.Rngs(0), **settings
    )

    def step(layer, x):
        gradients = nnx.grad(lambda layer: layer(x).sum())(layer)
        nnx.update(layer, gradients)

    assert names(layer, X) == [("softmax", (2, 3, 3))]
    assert [name for name, _ in names(step, layer, X)] == ["softmax", "softmax backward"]
    assert layer.rngs.count[...] == 0
