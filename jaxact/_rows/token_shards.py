"""A batch of tokens of any shape and sharding, as the flat operands of the head on each device."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxact._dispatch.call import Call
from jaxact._rows.arithmetic import apply_weight
from jaxact._rows.head import HeadOperands, Tokens, Vocabulary
from jaxact._rows.labels import locate_labels
from jaxact._rows.records import LossOptions
from jaxact._rows.sharding import on_shards

Body = Callable[[Call, HeadOperands], Any]


class Batch(NamedTuple):
    """All but the projection have the rank of `hidden`."""

    hidden: Array
    vocabulary: Vocabulary
    label: Array
    inverse_temperature: Array | None
    soft_cap: Array | None
    options: LossOptions
    mean_factor: Array | None = None  # on every token's weight


def for_each_token(body: Body, call: Call, batch: Batch, masked_is_padding: bool = True) -> Any:
    """The results of `body`, which have a row for each token, in the shape of the labels."""

    def on_shard(call: Call, shard: Batch) -> Any:
        results = body(call, _flattened(call, shard, masked_is_padding))
        return jax.tree.map(lambda result: result.reshape(shard.label.shape), results)

    return jax.tree.map(lambda result: result[..., 0], _on_shards(on_shard, call, batch))


def sum_over_tokens(body: Body, call: Call, batch: Batch) -> Array:
    def on_shard(call: Call, shard: Batch) -> Array:
        total = jnp.sum(body(call, _flattened(call, shard, masked_is_padding=True)))
        return total.reshape([1] * shard.label.ndim)

    return jnp.sum(_on_shards(on_shard, call, batch))


def _on_shards(body: Callable[[Call, Batch], Any], call: Call, batch: Batch) -> Any:
    of_hidden, of_projection = [*range(-batch.hidden.ndim, -1), None], [None, -1]
    return on_shards(body, call, batch, layouts=[of_hidden, of_projection])


def _flattened(call: Call, batch: Batch, masked_is_padding: bool) -> HeadOperands:
    shape = batch.hidden.shape[:-1]

    def per_token(value: Array) -> Array:
        width = value.shape[-1]
        return jnp.broadcast_to(value, (*shape, width)).reshape(math.prod(shape), width)

    projection, *vectors = batch.vocabulary
    vocabulary = Vocabulary(projection, *jax.tree.map(lambda v: v.reshape(1, v.shape[-1]), vectors))
    hidden, label, inverse_temperature, soft_cap, options, mean_factor = jax.tree.map(
        per_token, (batch.hidden, *batch[2:])
    )
    labels = locate_labels(
        call,
        label,
        projection.shape[1],
        vocabulary.where,
        vocabulary.class_weights,
        masked_is_padding,
    )
    if mean_factor is not None:
        options = options._replace(token_weights=apply_weight(options.token_weights, mean_factor))
    tokens = Tokens(hidden, labels, inverse_temperature, soft_cap, options)
    return HeadOperands(tokens, vocabulary)
