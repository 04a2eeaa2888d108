"""The sigmoid head: many labels a token, holding neither the logits nor dense labels."""

import functools
import operator

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jaxact._arguments.calls import AxisName, compiled
from jaxact._arguments.head import (
    ChunkSize,
    HeadSettings,
    Projection,
    Reduction,
    head_batch,
    head_settings,
    scalar_or_per_class,
    token_positives,
)
from jaxact._arguments.labels import LabelOptions
from jaxact._arguments.options import POS_WEIGHT, TOKEN_WEIGHTS
from jaxact._dispatch.call import Call, RowFunction
from jaxact._dispatch.settings import Implementation
from jaxact._functions.binary_losses import binary_cross_entropy
from jaxact._head.objectives import Objective, projected_losses, projected_total
from jaxact._head.products import AllLogits
from jaxact._head.records import Operands
from jaxact._head.reductions import reduced, weighted
from jaxact._rows.sharding import shard_total

_SIGMOID = RowFunction("linear_sigmoid_binary_cross_entropy", makes_logits=True)
# Up to this many positives, comparing every column with each is faster than a scatter.
_FEW_POSITIVES = 8


def linear_sigmoid_binary_cross_entropy(
    hidden: ArrayLike,
    weights: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    pos_weight: ArrayLike | None = None,
    token_weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    precision: PrecisionLike = None,
    chunk_size: ChunkSize = None,
    where: ArrayLike | None = None,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array:
    """`sigmoid_binary_cross_entropy` of `hidden @ weights + bias`, summed over all the classes.

    It serves extreme multi-label classification, and SigLIP. The other arguments are those of
    `linear_softmax_cross_entropy`.

    Args:
        labels: Shape `(..., k)`: each token's positive classes. Negative ones pad the list, and
            one past the last class gives NaN, and no gradient.
        pos_weight: The weight of positives; a scalar, or one value per class.
        token_weights: A factor on each token's loss. 0 makes the token padding.

    Returns:
        One loss per token, or their reduction.

    Raises:
        ValueError: If shapes do not fit, or an option, `reduction` or `chunk_size` is invalid.
        TypeError: If `labels` are not integers.

    Examples:
        >>> images = texts = jnp.eye(3)  # SigLIP: the text of image i is its one positive
        >>> pairs = jnp.arange(3)[:, None]
        >>> loss = jaxact.linear_sigmoid_binary_cross_entropy
        >>> print(loss(10 * images, texts.T, pairs, bias=-5.0))
        [0.02 0.02 0.02]
    """
    settings = head_settings(hidden, implementation, axis_name, precision, chunk_size, reduction)
    options = POS_WEIGHT.checked(pos_weight), TOKEN_WEIGHTS.checked(token_weights)
    return _loss(settings, hidden, weights, bias, labels, where, *options)


@compiled(_SIGMOID.name)
def _loss(
    settings: HeadSettings,
    hidden: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike | None,
    labels: ArrayLike,
    where: ArrayLike | None,
    pos_weight: ArrayLike | None,
    token_weights: ArrayLike | None,
) -> Array:
    options = LabelOptions(None, None, None, token_weights=token_weights)
    rows, batch = head_batch(
        _SIGMOID, settings, {"": Projection(hidden, weights, bias)}, where, options
    )
    batch = batch._replace(positives=token_positives(rows, labels))
    if (factors := POS_WEIGHT.as_array(pos_weight, rows.dtype)) is not None:
        per_class = scalar_or_per_class(rows, POS_WEIGHT.name, factors)
        batch = batch._replace(vocabulary=batch.vocabulary._replace(class_weights=per_class))

    def body(call: Call, operands: Operands) -> tuple[Array, None]:
        objective = Objective(settings.head(call), _tile_losses, needs_whole_rows=False)
        assert operands.tokens.labels is not None
        is_invalid = operands.tokens.labels.out_of_range
        if settings.reduction == "none":
            losses = projected_losses(objective, operands)
        else:
            losses, is_invalid = projected_total(objective, operands)[0], jnp.any(is_invalid)
        return shard_total(losses, call) + jnp.where(is_invalid, jnp.nan, 0.0), None

    return reduced(body, rows.call, batch, settings.reduction)[0]


def _tile_losses(logits: AllLogits, tile: Operands, first: Array) -> tuple[Array, None]:
    (x,), (tokens, vocabulary) = logits, tile
    assert tokens.labels is not None
    labels = _dense(jnp.maximum(tokens.labels.column, -1) - first, x.shape[1]).astype(x.dtype)
    losses = binary_cross_entropy(x, labels, vocabulary.where, vocabulary.class_weights)
    return weighted(tokens, jnp.sum(losses, 1, keepdims=True)), None


def _dense(columns: Array, width: int) -> Array:
    """For each token and each of these classes, whether `columns` lists it."""
    if columns.shape[1] <= _FEW_POSITIVES:
        hits = (each[:, None] == jnp.arange(width, dtype=each.dtype)[None] for each in columns.T)
        return functools.reduce(operator.or_, hits, jnp.zeros((1, width), bool))

    def of_token(columns: Array) -> Array:
        none = jnp.zeros(width, bool)
        return none.at[columns].set(True, mode="drop", wrap_negative_indices=False)

    return jax.vmap(of_token)(columns)
