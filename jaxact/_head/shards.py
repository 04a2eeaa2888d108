"""A batch of tokens of any shape and sharding, as the flat operands of the head on each device."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxact._dispatch.call import Call
from jaxact._head.records import Operands, Tokens, Vocabulary
from jaxact._rows.labels import locate_labels, locate_positives
from jaxact._rows.records import LossOptions
from jaxact._rows.sharding import on_shards


class Batch(NamedTuple):
    """All but the weights have the rank of the hidden states."""

    hidden: tuple[Array, ...]
    vocabulary: Vocabulary
    options: LossOptions
    label: Array | None = None
    positives: Array | None = None
    inverse_temperature: Array | None = None
    soft_cap: Array | None = None
    beta: Array | None = None
    mean_factor: Array | None = None


def on_token_shards(
    body: Callable[[Call, Operands], tuple[Array | None, Any]],
    call: Call,
    batch: Batch,
    masked_is_padding: bool = True,
) -> tuple[Any, Any]:
    """The sum of the first result of `body`, and its second in the shape of the tokens."""

    def on_shard(call: Call, shard: Batch) -> Any:
        shape = (*shard.hidden[0].shape[:-1], 1)
        summand, per_token = body(call, _flattened(call, shard, masked_is_padding))
        total = jax.tree.map(lambda each: jnp.sum(each).reshape([1] * len(shape)), summand)
        return total, jax.tree.map(lambda each: each.reshape(shape), per_token)

    of_hidden, of_weights = [*range(-batch.hidden[0].ndim, -1), None], [None, -1]
    layouts: Any = [of_hidden] * len(batch.hidden) + [of_weights] * len(batch.hidden)
    total, per_token = on_shards(on_shard, call, batch, layouts=layouts)
    return jax.tree.map(jnp.sum, total), jax.tree.map(lambda each: each[..., 0], per_token)


def _flattened(call: Call, batch: Batch, masked_is_padding: bool) -> Operands:
    shape, (weights, *vectors) = batch.hidden[0].shape[:-1], batch.vocabulary
    classes = weights[0].shape[1]

    def per_token(value: Array) -> Array:
        width = value.shape[-1]
        return jnp.broadcast_to(value, (*shape, width)).reshape(math.prod(shape), width)

    def per_class(value: Array) -> Array:
        return jnp.broadcast_to(value.reshape(1, value.shape[-1]), (1, classes))

    weights = tuple(_with_whole_features(each, 0) for each in weights)
    vocabulary = Vocabulary(weights, *jax.tree.map(per_class, vectors))
    flat = jax.tree.map(per_token, batch._replace(vocabulary=None))  # type: ignore[arg-type]
    hidden = tuple(_with_whole_features(each, 1) for each in flat.hidden)
    labels = None
    if flat.label is not None:
        labels = locate_labels(
            call, flat.label, classes, vocabulary.where, vocabulary.class_weights, masked_is_padding
        )
        kept = labels.kept
    else:
        token_weights = flat.options.token_weights
        kept = (
            jnp.ones_like(hidden[0], bool, (math.prod(shape), 1))
            if token_weights is None
            else token_weights != 0.0
        )
    if flat.positives is not None:
        labels = locate_positives(call, flat.positives, classes, kept)
        kept = labels.kept
    tokens = Tokens(
        hidden,
        kept,
        labels,
        flat.inverse_temperature,
        flat.soft_cap,
        flat.beta,
        flat.options,
        flat.mean_factor,
    )
    return Operands(tokens, vocabulary)


def _with_whole_features(matrix: Array, axis: int) -> Array:
    """On an Auto mesh, the features gathered now. XLA would otherwise do it for every chunk."""
    mesh = jax.typeof(matrix).sharding.mesh
    if AxisType.Auto not in mesh.axis_types or AxisType.Explicit in mesh.axis_types:
        return matrix
    spec = [None if each == axis else PartitionSpec.UNCONSTRAINED for each in range(2)]
    return jax.lax.with_sharding_constraint(matrix, NamedSharding(mesh, PartitionSpec(*spec)))
