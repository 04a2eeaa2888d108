"""A loop over chunks of tokens."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import ad

from jaxact._rows.linear_call import recomputed

# Each chunk also reads the projection and updates its gradient, so small chunks waste bandwidth.
_CHUNK_LOGITS = 2**26
_LEAST_CHUNK_TOKENS = 256


def chunk_count(tokens: int, classes: int, chunk_size: int | None) -> int:
    if jax.export.is_symbolic_dim(tokens) or jax.export.is_symbolic_dim(classes):
        return 1 if chunk_size is None else -(-tokens // chunk_size)
    size = chunk_size or max(_LEAST_CHUNK_TOKENS, _CHUNK_LOGITS // max(classes, 1))
    least = max(1, math.ceil(tokens / size))
    # A count that divides the tokens saves a padded copy of the hidden states.
    return next((count for count in range(least, least * 5 // 4 + 2) if tokens % count == 0), least)


def over_chunks(
    step: Callable[[Any], tuple[Any, Any]], per_token: Any, count: int, checkpoint: bool = True
) -> tuple[Any, Any]:
    """Runs `step` on each chunk. Its first results have a row per token; its second are summed.

    Chunk `i` of `n` is every `n`th token from `i`, so that it draws evenly on all devices when
    the tokens are sharded. Without the `checkpoint`, autodiff keeps what every step computes.
    """
    if count == 1:
        return step(per_token)
    tokens = jax.tree.leaves(per_token)[0].shape[0]
    size = -(-tokens // count)

    def split(value: Array) -> Array:
        # False makes the added tokens padding, and 1 is in range for every option.
        filler = jnp.full((), value.dtype != bool, value.dtype)
        padded = jax.lax.pad(value, filler, [(0, size * count - tokens, 0), (0, 0, 0)])
        return padded.reshape(size, count, value.shape[1])

    def join(value: Array) -> Array:
        return value.swapaxes(0, 1).reshape(size * count, value.shape[2])[:tokens]

    chunks = jax.tree.map(split, per_token)

    def chunk_step(index: Array) -> tuple[Any, Any]:
        take = functools.partial(jax.lax.dynamic_index_in_dim, index=index, axis=1, keepdims=False)
        return step(jax.tree.map(take, chunks))

    # Traced once, for both its type and the loop.
    traced, shapes = jax.make_jaxpr(chunk_step, return_shape=True)(jnp.int32(0))
    structure = jax.tree.structure(shapes)
    run = jaxpr_as_fun(traced)
    run = recomputed(run) if checkpoint else run

    def add_chunk(totals: Any, index: Array) -> tuple[Any, Any]:
        own, summed = jax.tree.unflatten(structure, run(index))
        return jax.tree.map(jnp.add, totals, summed), own

    total_types = jax.tree.unflatten(structure, traced.out_avals)[1]
    zeros = jax.tree.map(lambda each: ad.instantiate_zeros(ad.Zero(each)), total_types)
    summed, stacked = jax.lax.scan(add_chunk, zeros, jnp.arange(count, dtype=jnp.int32))
    return jax.tree.map(join, stacked), summed
