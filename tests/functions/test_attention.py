"""`flax_attention` in Flax's layers, beside their own attention."""

import functools

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxact
import reference
from support import assert_close, in_float64, needs_nnx, normal, quick_jit, with_gradients

pytestmark = pytest.mark.usefixtures("lenient")
X, KEY = normal(0, (2, 5, 8), scale=1), jax.random.key(0)
CAUSAL = np.tri(5, dtype="float32")[None, None].repeat(2, 0)


def assert_same(ours, theirs, tolerance=1e-5):
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, theirs)
    ours, theirs = jax.tree.map(lambda each: np.asarray(each, float), (ours, theirs))
    chex.assert_trees_all_close(ours, theirs, atol=tolerance)


def doubling_einsum():
    return lambda *arguments: 2 * jnp.einsum(*arguments)


@pytest.mark.parametrize(
    ("settings", "mask"),
    [
        ({"dropout_rate": 0.3}, CAUSAL),
        ({"dropout_rate": 0.3, "broadcast_dropout": False, "precision": "highest"}, CAUSAL > 0),
        ({"dtype": jnp.bfloat16}, CAUSAL.astype("int8")),
        ({"dtype": jnp.bfloat16, "force_fp32_for_softmax": True, "dropout_rate": 0.3}, None),
        (
            dict.fromkeys(
                ["qk_attn_weights_einsum_cls", "attn_weights_value_einsum_cls"], doubling_einsum
            ),
            None,
        ),
    ],
)
@pytest.mark.one_in(3)
def test_linen_outputs_sown_weights_and_gradients(settings, mask):
    @quick_jit
    def both(x):
        def run(**attention):
            layer = nn.MultiHeadAttention(2, deterministic=False, **settings, **attention)
            keywords = {"mask": mask, "sow_weights": True, "dropout_rng": KEY, "mutable": True}
            y, pullback, state = jax.vjp(
                lambda x: layer.init_with_output(KEY, x, **keywords), x, has_aux=True
            )
            return y, pullback(y), state["intermediates"]

        return run(attention_fn=jaxact.flax_attention), run()

    assert_same(*both(X), 0.06 if "dtype" in settings else 1e-4)


def test_linen_decoding():
    layer = nn.MultiHeadAttention(2, attention_fn=jaxact.flax_attention, decode=True)
    variables = quick_jit(layer.init)(KEY, X)

    def step(cache, x):
        y, state = layer.apply(variables | cache, x[:, None], mutable="cache")
        return state, y[:, 0]

    _, steps = jax.lax.scan(step, {"cache": variables["cache"]}, X.swapaxes(0, 1))
    whole = quick_jit(nn.MultiHeadAttention(2).apply)(variables, X, mask=CAUSAL)
    assert_same(steps.swapaxes(0, 1), whole)


@needs_nnx
@pytest.mark.parametrize(
    ("settings", "keywords"),
    [
        ({"num_kv_heads": 2, "dropout_rate": 0.3}, {"mask": CAUSAL, "sow_weights": True}),
        ({"num_kv_heads": 1}, {"is_causal": True}),
        ({"decode": True}, {}),
    ],
)
def test_nnx(settings, keywords):
    from flax import nnx

    def run(x, **attention):
        options = {"decode": False, "deterministic": False} | settings | attention
        layer = nnx.MultiHeadAttention(4, 8, rngs=nnx.Rngs(0), **options)
        if layer.decode:
            layer.init_cache(x.shape)
            return [layer(x[:, i : i + 1]) for i in range(2)]
        y = layer(x, **keywords)
        return y, jax.tree.leaves(nnx.state(layer, nnx.Intermediate))

    ours, theirs = quick_jit(lambda x: (run(x, attention_fn=jaxact.flax_attention), run(x)))(X)
    assert_same(ours, theirs)
    assert len(ours[1]) == 1 or "sow_weights" not in keywords


def test_a_query_with_no_key_left_gives_zeros():
    q, k, v = normal(0, (3, 2, 1, 4))
    mask = np.array([[1, 1], [0, 0]])
    y, pullback = jax.vjp(lambda *qkv: jaxact.flax_attention(*qkv, mask=mask), q, k, v)
    for each in (y, pullback(jnp.ones_like(y))[0]):
        assert (each[0] != 0).all()
        np.testing.assert_array_equal(each[1], 0)


@pytest.mark.parametrize("with_extras", [False, True])
def test_soft_cap_sinks_bias_and_grouped_queries(with_extras):
    def ours(q, k, v, cap, bias=None, sinks=None):
        return jaxact.flax_attention(q, k, v, bias, is_causal=True, sinks=sinks, soft_cap=cap)

    def plain(q, k, v, cap, bias=0.0, sinks=None):
        k, v = k.repeat(2, -2), v.repeat(2, -2)
        scores = cap * jnp.tanh(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 2 / cap) + bias
        sink = None if sinks is None else sinks[:, None, None]
        weights = reference.softmax(scores, where=np.tri(3, 5, dtype=bool), sink=sink)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v)

    # As many examples as heads, so that sinks on the wrong axis would show.
    shapes = [(4, 3, 4, 4), (4, 5, 2, 4), (4, 5, 2, 3)]
    arguments = [normal(i, shape, scale=1) for i, shape in enumerate(shapes)] + [jnp.float32(1.5)]
    arguments += [normal(3, (3, 5)), normal(4, (4,))] * with_extras
    found, expected = (
        quick_jit(with_gradients(ours))(*arguments),
        in_float64(with_gradients(plain), *arguments),
    )
    assert_close(found, expected, ulps=16, noise=32)


def test_sharded_examples_and_heads():
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu")[:4])
    q, k, v = np.asarray(normal(0, (3, 2, 3, 4, 4), scale=1))
    attend = functools.partial(jaxact.flax_attention, is_causal=True, sinks=np.arange(4.0))
    arrays = q, k[:, :, :2], v[:, :, :2]
    placed = jax.device_put(arrays, NamedSharding(mesh, PartitionSpec("data", None, "model")))
    assert_same(*(np.asarray(quick_jit(attend)(*each)) for each in (placed, arrays)))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"key": np.ones((5, 2, 4))}, "key_heads divides"),
        ({"mask": np.ones((4, 4))}, "must broadcast"),
        ({"sinks": np.ones(2)}, "one value per head"),
        ({"soft_cap": 0.0}, "positive"),
        ({"soft_cap": np.ones(3)}, "scalar"),
        ({"dropout_rate": 0.1}, "dropout_rng"),
        ({"dropout_rate": 1.0, "dropout_rng": KEY}, "below 1"),
    ],
)
def test_errors(keywords, message):
    arrays = dict.fromkeys(["query", "key", "value"], np.ones((5, 3, 4)))
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: jaxact.flax_attention(**arrays | keywords))
