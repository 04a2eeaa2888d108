"""Whole programs, with the casts, scales, masks and products that users put around a call.

Each is written once, against a library: jaxact, or `PEERS`, as after a change of import.
"""

import math
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec

from jaxact_benchmarks.functions import FUNCTIONS


def _segment_parts(x: Array, ids: Array, count: int) -> tuple[Array, Array, Array]:
    """The usual composition's maxima, shifted logits and sums."""
    peak = jax.ops.segment_max(jax.lax.stop_gradient(x), ids, count)
    gap = x - peak[ids]
    return peak, gap, jax.ops.segment_sum(jnp.exp(gap), ids, count)


def _segment_softmax(x: Array, ids: Array, count: int) -> Array:
    _, gap, total = _segment_parts(x, ids, count)
    return jnp.exp(gap) / total[ids]


def _segment_log_softmax(x: Array, ids: Array, count: int) -> Array:
    _, gap, total = _segment_parts(x, ids, count)
    return gap - jnp.log(total)[ids]


def _segment_logsumexp(x: Array, ids: Array, count: int) -> Array:
    peak, _, total = _segment_parts(x, ids, count)
    return peak + jnp.log(total)


PEERS = types.SimpleNamespace(
    flax_attention=nn.dot_product_attention,
    segment_softmax=_segment_softmax,
    segment_log_softmax=_segment_log_softmax,
    segment_logsumexp=_segment_logsumexp,
    softmax_cross_entropy=optax.softmax_cross_entropy,
    softmax=jax.nn.softmax,
    log_softmax=jax.nn.log_softmax,
    logsumexp=jax.nn.logsumexp,
    softmax_cross_entropy_with_integer_labels=optax.softmax_cross_entropy_with_integer_labels,
    log_prob_and_entropy=FUNCTIONS["log_prob_and_entropy"].peer,
    softmax_kl_divergence=FUNCTIONS["KL divergence"].peer,
)


class Program(NamedTuple):
    run: Callable[..., Any]  # takes the library, and then the arguments
    arguments: Callable[[], tuple[Any, ...]]
    logits: tuple[int, ...]  # their shape, with the classes last
    specs: tuple[PartitionSpec, ...] | None = None  # of the arguments, on an Auto axis "x"


def _normal(seed: int, *shape: int, dtype: str = "float32") -> Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def _labels(classes: int, *shape: int) -> Array:
    return jax.random.randint(jax.random.key(9), shape, 0, classes)


def classifier(batch: int, classes: int) -> Program:
    model = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(classes)])

    def step(library: Any, params: Any, features: Array, labels: Array) -> Any:
        def loss(params: Any) -> Array:
            logits = model.apply(params, features)
            return library.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        return jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params))

    def arguments() -> tuple[Any, ...]:
        features = _normal(0, batch, 64)
        return model.init(jax.random.key(1), features), features, _labels(classes, batch)

    return Program(step, arguments, (batch, classes))


def language_head(
    tokens: int,
    features: int,
    classes: int,
    bias: bool = False,
    soft_cap: float | None = None,
    sharded: bool = False,
) -> Program:
    """A bfloat16 product, cast up for the loss, with its gradients."""

    def step(library: Any, hidden: Array, weights: Array, offsets: Array, labels: Array) -> Any:
        def loss(hidden: Array, weights: Array, offsets: Array) -> Array:
            logits = (hidden @ weights).astype(jnp.float32)
            logits = logits + offsets if bias else logits
            logits = soft_cap * jnp.tanh(logits / soft_cap) if soft_cap else logits
            return library.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        return jax.value_and_grad(loss, range(2 + bias))(hidden, weights, offsets)

    def arguments() -> tuple[Any, ...]:
        hidden = _normal(0, tokens, features, dtype="bfloat16") * (2 / math.sqrt(features))
        weights = _normal(1, features, classes, dtype="bfloat16")
        return hidden, weights, _normal(2, classes), _labels(classes, tokens)

    specs = PartitionSpec(), PartitionSpec(None, "x"), PartitionSpec("x"), PartitionSpec()
    return Program(step, arguments, (tokens, classes), specs if sharded else None)


def attention(
    heads: int, queries: int, keys: int, dtype: str = "float32", gradients: bool = True
) -> Program:
    def step(library: Any, *qkv: Array) -> Any:
        def attend(query: Array, key: Array, value: Array) -> Array:
            scores = jnp.einsum("hqd,hkd->hqk", query, key).astype(jnp.float32) * 0.125
            causal = jnp.tri(queries, keys, keys - queries, dtype=bool)
            return library.softmax(jnp.where(causal, scores, -1e30)).astype(dtype) @ value

        output, pullback = jax.vjp(attend, *qkv)
        return pullback(output) if gradients else output

    def arguments() -> tuple[Any, ...]:
        lengths = enumerate((queries, keys, keys))
        return tuple(_normal(seed, heads, length, 64, dtype=dtype) for seed, length in lengths)

    return Program(step, arguments, (heads, queries, keys))


def segmentation(classes: int, side: int) -> Program:
    def step(library: Any, weights: Array, features: Array, labels: Array) -> Any:
        def loss(weights: Array) -> Array:
            logits = jnp.einsum("cf,nfhw->nchw", weights, features)
            return library.softmax_cross_entropy_with_integer_labels(logits, labels, 1).mean()

        return jax.value_and_grad(loss)(weights)

    def arguments() -> tuple[Any, ...]:
        features = _normal(1, 8, 16, side, side)
        return _normal(0, classes, 16), features, _labels(classes, 8, side, side)

    return Program(step, arguments, (8, side, side, classes))


def sampling(batch: int, classes: int, min_p: bool = True) -> Program:
    """The weights to draw from: after min-p filtering, or else cast back to bfloat16."""

    def step(library: Any, logits: Array, temperature: Array) -> Array:
        probabilities = library.softmax(logits.astype(jnp.float32) / temperature)
        if not min_p:
            return probabilities.astype(logits.dtype)
        return jnp.maximum(probabilities - 0.05 * probabilities.max(-1, keepdims=True), 0.0)

    def arguments() -> tuple[Any, ...]:
        return _normal(0, batch, classes, dtype="bfloat16"), jnp.float32(0.7)

    return Program(step, arguments, (batch, classes))


def policy(tokens: int, classes: int, gradients: bool) -> Program:
    """Reinforcement learning's log-probabilities, with an entropy bonus."""

    def step(library: Any, logits: Array, actions: Array, temperature: Array) -> Any:
        def objective(logits: Array) -> Array:
            tempered = logits.astype(jnp.float32) / temperature
            log_prob, entropy = library.log_prob_and_entropy(tempered, actions, -1, None)
            return (log_prob + 0.01 * entropy).mean()

        return (jax.value_and_grad(objective) if gradients else objective)(logits)

    def arguments() -> tuple[Any, ...]:
        logits = _normal(0, tokens, classes, dtype="bfloat16")
        return logits, _labels(classes, tokens), jnp.float32(0.7)

    return Program(step, arguments, (tokens, classes))


def distillation(tokens: int, classes: int) -> Program:
    def step(library: Any, student: Array, teacher: Array) -> Any:
        def loss(student: Array) -> Array:
            both = (logits.astype(jnp.float32) / 2 for logits in (student, teacher))
            return library.softmax_kl_divergence(*both, -1, None).mean()

        return jax.value_and_grad(loss)(student)

    def arguments() -> tuple[Any, ...]:
        return tuple(_normal(seed, tokens, classes, dtype="bfloat16") for seed in range(2))

    return Program(step, arguments, (tokens, classes))


def router(tokens: int, experts: int) -> Program:
    """A mixture of experts' gates, with the balance loss, the z-loss and their gradient."""

    def step(library: Any, weights: Array, hidden: Array) -> Any:
        def loss(weights: Array) -> tuple[Array, Array]:
            logits = (hidden @ weights).astype(jnp.float32)
            gates, z_loss = library.softmax(logits), library.logsumexp(logits, -1) ** 2
            return experts * jnp.sum(gates.mean(0) ** 2) + 1e-3 * z_loss.mean(), gates

        return jax.value_and_grad(loss, has_aux=True)(weights)

    def arguments() -> tuple[Any, ...]:
        weights = _normal(0, 256, experts, dtype="bfloat16") / 16
        return weights, _normal(1, tokens, 256, dtype="bfloat16")

    return Program(step, arguments, (tokens, experts))


def flax_layer(batch: int, length: int, dtype: str = "float32") -> Program:
    """The gradient of a causal linen attention layer of 8 heads."""

    def step(library: Any, params: Any, x: Array) -> Any:
        layer = nn.MultiHeadAttention(8, dtype, attention_fn=library.flax_attention)
        mask = nn.make_causal_mask(x[..., 0])
        output, pullback = jax.vjp(lambda params: layer.apply(params, x, mask=mask), params)
        return pullback(output)[0]["params"]["query"]["kernel"]

    def arguments() -> tuple[Any, ...]:
        x = _normal(0, batch, length, 256, dtype=dtype)
        return nn.MultiHeadAttention(8).init(jax.random.key(1), x), x

    return Program(step, arguments, (batch, 8, length, length))


def graph(name: str, edges: int, nodes: int, heads: int, gradients: bool) -> Program:
    """A segment function of the scores of edges that lie in no order."""

    def step(library: Any, scores: Array, receivers: Array) -> Any:
        output, pullback = jax.vjp(lambda x: getattr(library, name)(x, receivers, nodes), scores)
        return (output, pullback(jnp.square(output))) if gradients else output

    def arguments() -> tuple[Any, ...]:
        receivers = jax.random.permutation(jax.random.key(1), jnp.arange(edges) % nodes)
        return _normal(0, edges, heads), receivers

    return Program(step, arguments, (heads, edges))


def shared_logits(copies: int, rows: int, classes: int) -> Program:
    """The dense loss of one set of logits against several sets of labels, under vmap."""

    def step(library: Any, logits: Array, labels: Array) -> Array:
        return jax.vmap(library.softmax_cross_entropy, (None, 0))(logits, labels)

    def arguments() -> tuple[Any, ...]:
        return _normal(0, rows, classes), jnp.abs(_normal(1, copies, rows, classes))

    return Program(step, arguments, (rows, classes))


ON_CPU = {
    "Flax classifier step, 128 x 10": classifier(128, 10),
    "Flax classifier step, 2048 x 1000": classifier(2048, 1000),
    "attention with gradients, 64 x 128 keys": attention(64, 128, 128),
    "attention with gradients, 8 x 1024 keys": attention(8, 1024, 1024),
    "segmentation step, 21 classes on axis 1": segmentation(21, 160),
    "sampling, 1 x 50257": sampling(1, 50257),
    "sampling, 32 x 131072": sampling(32, 131072),
    "Flax attention layer step, 16 x 64": flax_layer(16, 64),
    "Flax attention layer step, 2 x 768": flax_layer(2, 768),
    "dense loss of shared logits, 10 classes": shared_logits(32, 8192, 10),
    "dense loss of shared logits, 4096 classes": shared_logits(32, 32, 4096),
} | {
    f"{name}{' with gradient' * gradients}, {nodes} x {heads}": graph(
        name, 2**20 // heads, nodes, heads, gradients
    )
    for name in ("segment_softmax", "segment_log_softmax", "segment_logsumexp")
    for nodes, heads in ((10000, 8), (500, 1))
    for gradients in (False, True)
}
ON_ACCELERATOR = {
    "head step, 131072 classes": language_head(4096, 1024, 131072),
    "head step, 50257 classes, bias": language_head(4096, 768, 50257, bias=True),
    "head step, 262144 classes, soft cap": language_head(2048, 1024, 262144, soft_cap=30.0),
    "head step, 131072 classes, sharded": language_head(4096, 1024, 131072, sharded=True),
    "policy, 131072 classes": policy(2048, 131072, gradients=False),
    "policy with gradient, 151936 classes": policy(2048, 151936, gradients=True),
    "distillation step, 131072 classes": distillation(2048, 131072),
    "sampling, 2048 x 131072": sampling(2048, 131072, min_p=False),
    "min-p sampling, 256 x 131072": sampling(256, 131072),
    "min-p sampling, 8 x 50257": sampling(8, 50257),
    "attention, 32768 keys": attention(8, 1024, 32768, "bfloat16", gradients=False),
    "attention with gradients, 32768 keys": attention(8, 1024, 32768, "bfloat16"),
    "attention, 4096 keys": attention(16, 4096, 4096, "bfloat16", gradients=False),
    "attention with gradients, 4096 keys": attention(16, 4096, 4096, "bfloat16"),
    "router step, 256 experts": router(262144, 256),
    "segmentation step, 150 classes on axis 1": segmentation(150, 256),
    "Flax classifier step, 16384 x 1000": classifier(16384, 1000),
}
