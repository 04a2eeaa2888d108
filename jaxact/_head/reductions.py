"""From each token's loss to "none", "sum" or "mean"."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxact._dispatch.call import Call
from jaxact._head.records import Operands, Tokens
from jaxact._head.shards import Batch, on_token_shards
from jaxact._rows.arithmetic import apply_weight
from jaxact._rows.label_losses import example_weight
from jaxact_kernels.maths.precision import working_dtype


def reduced(
    body: Callable[[Call, Operands], tuple[Array, Any]], call: Call, batch: Batch, reduction: str
) -> tuple[Array, Any]:
    """The loss, and the other values per token that `body` returns beside it.

    `body` returns losses that have their `loss_factor`. Unless they are to be kept apart, it may
    have added them up already.
    """
    if reduction == "none":
        return on_token_shards(lambda *both: (None, body(*both)), call, batch)[1]
    if reduction == "mean":
        # Divided beforehand, so that the gradients need no second array to be scaled into.
        weight, _ = on_token_shards(lambda _, each: (_weight(each.tokens), None), call, batch)
        factor = jnp.where(weight == 0.0, 0.0, 1.0 / jnp.where(weight == 0.0, 1.0, weight))
        batch = batch._replace(mean_factor=factor.reshape([1] * batch.hidden[0].ndim))
    return on_token_shards(body, call, batch)


def loss_factor(tokens: Tokens) -> Array | None:
    """The token's weight, over the mean's divisor."""
    weights = tokens.options.token_weights
    return weights if tokens.mean_factor is None else apply_weight(weights, tokens.mean_factor)


def weighted(tokens: Tokens, losses: Array) -> Array:
    """The losses with their factor, and 0 for padding."""
    return apply_weight(loss_factor(tokens), jnp.where(tokens.kept, losses, 0.0))


def _weight(tokens: Tokens) -> Array:
    of_class = tokens.labels.weight if tokens.labels else None
    dtype = working_dtype(tokens.hidden[0].dtype)
    return example_weight(tokens.kept, dtype, tokens.options.token_weights, of_class)
