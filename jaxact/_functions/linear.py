"""The language-model head: projection and loss together, never holding all the logits."""

from typing import Any, Literal, overload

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
    token_labels,
)
from jaxact._arguments.labels import LabelOptions
from jaxact._arguments.options import (
    CLASS_WEIGHTS,
    LABEL_SMOOTHING,
    ONE,
    SOFT_CAP,
    TEMPERATURE,
    TOKEN_WEIGHTS,
    Z_LOSS,
    ZERO,
)
from jaxact._dispatch.call import Call, RowFunction
from jaxact._dispatch.settings import Implementation
from jaxact._head.objectives import Objective, projected_total
from jaxact._head.products import AllLogits
from jaxact._head.records import Operands
from jaxact._head.reductions import loss_factor, reduced
from jaxact._head.shards import Batch, on_token_shards
from jaxact._head.statistics import Summary, projected_statistics, tile_statistics
from jaxact._rows.label_losses import label_log_prob_and_entropy, label_loss, loss_statistics
from jaxact._rows.metrics import Prediction, TokenMetrics, token_metrics
from jaxact._rows.records import RowStatistics
from jaxact._rows.statistics import WITH_MEAN_GAP, whole_rows

_CROSS_ENTROPY = RowFunction("linear_softmax_cross_entropy", makes_logits=True)
_WITH_LOG_PROB = RowFunction("linear_log_prob_and_entropy", makes_logits=True)


@overload
def linear_softmax_cross_entropy(
    hidden: ArrayLike,
    weights: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    token_weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    precision: PrecisionLike = None,
    chunk_size: ChunkSize = None,
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    label_smoothing: ArrayLike = ZERO,
    z_loss: ArrayLike = ZERO,
    class_weights: ArrayLike | None = None,
    temperature: ArrayLike = ONE,
    soft_cap: ArrayLike | None = None,
    return_aux: Literal[False] = False,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array: ...


@overload
def linear_softmax_cross_entropy(
    hidden: ArrayLike,
    weights: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    token_weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    precision: PrecisionLike = None,
    chunk_size: ChunkSize = None,
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    label_smoothing: ArrayLike = ZERO,
    z_loss: ArrayLike = ZERO,
    class_weights: ArrayLike | None = None,
    temperature: ArrayLike = ONE,
    soft_cap: ArrayLike | None = None,
    return_aux: Literal[True],
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> tuple[Array, TokenMetrics]: ...


def linear_softmax_cross_entropy(
    hidden: ArrayLike,
    weights: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    token_weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    precision: PrecisionLike = None,
    chunk_size: ChunkSize = None,
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    label_smoothing: ArrayLike = ZERO,
    z_loss: ArrayLike = ZERO,
    class_weights: ArrayLike | None = None,
    temperature: ArrayLike = ONE,
    soft_cap: ArrayLike | None = None,
    return_aux: bool = False,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array | tuple[Array, TokenMetrics]:
    """The integer-label cross-entropy of `hidden @ weights + bias`, one chunk of tokens at a time.

    Logits and gradient sums are at least float32. Labels, padding and the remaining options are
    as in `softmax_cross_entropy_with_integer_labels`.

    Args:
        hidden: Shape `(..., features)`.
        weights: Shape `(features, classes)`; for tied embeddings, `embedding.T`.
        labels: Class indices of shape `(...)`.
        bias: A scalar, or shape `(classes,)`.
        token_weights: A factor on each token's loss. With 0, the label may be anything.
        reduction: "mean" divides the sum by that of token weight times class weight over the
            tokens that are not padding, and is 0 if that is. Under `jax.grad`, "sum" and "mean"
            take three matrix products where "none" takes four.
        precision: That of the matrix products; by default that of `jax.default_matmul_precision`.
            With bfloat16 inputs at the default precision, the logits' gradient is rounded to
            bfloat16 for its two products.
        chunk_size: The most tokens in a chunk, or the most tokens and classes in a tile. With the
            pair, memory does not grow with the classes, and every reduction takes four products.
        where: Shape `(classes,)`; False removes a class, such as one that pads the vocabulary.
        return_aux: Whether to return `(loss, TokenMetrics)`. It takes no further product.

    Returns:
        One loss per token, or their reduction; with `return_aux`, that and the `TokenMetrics`.

    Raises:
        ValueError: If shapes do not fit, or an option, `reduction` or `chunk_size` is invalid.
        TypeError: If `labels` are not integers.

    Examples:
        >>> hidden, weights = jnp.ones((3, 8)), jnp.zeros((8, 100))
        >>> print(jaxact.linear_softmax_cross_entropy(hidden, weights, jnp.array([4, 7, -100])))
        [4.605 4.605 0.   ]
    """
    options = LabelOptions(
        ignore_index,
        TEMPERATURE.checked(temperature),
        SOFT_CAP.checked(soft_cap),
        LABEL_SMOOTHING.checked(label_smoothing),
        Z_LOSS.checked(z_loss),
        CLASS_WEIGHTS.checked(class_weights),
        TOKEN_WEIGHTS.checked(token_weights),
    )
    settings = head_settings(hidden, implementation, axis_name, precision, chunk_size, reduction)
    return _cross_entropy(
        (settings, bool(return_aux)), hidden, weights, bias, labels, where, options
    )


def linear_log_prob_and_entropy(
    hidden: ArrayLike,
    weights: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    precision: PrecisionLike = None,
    chunk_size: ChunkSize = None,
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    temperature: ArrayLike = ONE,
    soft_cap: ArrayLike | None = None,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> tuple[Array, Array]:
    """`log_prob_and_entropy` of `hidden @ weights + bias`, one chunk of tokens at a time.

    The results are those of `log_prob_and_entropy`, and the arguments those of
    `linear_softmax_cross_entropy`.

    Returns:
        The log-probability and the entropy of each token.

    Raises:
        ValueError: If shapes do not fit, or an option or `chunk_size` is invalid.
        TypeError: If `labels` are not integers.

    Examples:
        >>> hidden, weights = jnp.ones((2, 8)), jnp.zeros((8, 100))
        >>> print(*jaxact.linear_log_prob_and_entropy(hidden, weights, jnp.array([4, -1])))
        [-4.605  0.   ] [4.605 0.   ]
    """
    options = LabelOptions(
        ignore_index, TEMPERATURE.checked(temperature), SOFT_CAP.checked(soft_cap)
    )
    settings = head_settings(hidden, implementation, axis_name, precision, chunk_size)
    return _log_prob_and_entropy(settings, hidden, weights, bias, labels, where, options)


def _batch(function: RowFunction, settings: HeadSettings, *arguments: Any) -> tuple[Call, Batch]:
    *projection, labels, where, options = arguments
    rows, batch = head_batch(function, settings, {"": Projection(*projection)}, where, options)
    return rows.call, batch._replace(label=token_labels(rows, labels, options.ignore_index))


@compiled(_CROSS_ENTROPY.name)
def _cross_entropy(static: tuple[HeadSettings, bool], *arguments: Any) -> Any:
    settings, return_aux = static
    call, batch = _batch(_CROSS_ENTROPY, settings, *arguments)

    def body(call: Call, operands: Operands) -> tuple[Array, TokenMetrics | None]:
        summary = Summary(settings.head(call), loss_statistics(batch.options), return_aux)
        # With the classes split, a token's loss is not known until all of them have been seen.
        if settings.reduction == "none" or call.axis_name or summary.head.most_classes:
            return _losses(summary, operands, *projected_statistics(summary, operands))

        def of_chunk(logits: AllLogits, chunk: Operands, _: Array) -> Any:
            return _losses(summary, chunk, *tile_statistics(summary, logits[0], chunk))

        return projected_total(Objective(summary.head, of_chunk, needs_whole_rows=True), operands)

    loss, metrics = reduced(body, call, batch, settings.reduction)
    return (loss, metrics) if return_aux else loss


def _losses(
    summary: Summary, operands: Operands, local: RowStatistics, prediction: Prediction | None
) -> tuple[Array, TokenMetrics | None]:
    tokens, call = operands.tokens, summary.head.call
    assert tokens.labels is not None
    values = whole_rows(call, summary.program, local, tokens.inverse_temperature, tokens.labels)
    given = values, tokens.inverse_temperature, tokens.labels
    losses = label_loss(*given, tokens.options._replace(token_weights=loss_factor(tokens)))
    if prediction is None:
        return losses, None
    classes = operands.vocabulary.weights[0].shape[1]
    return losses, token_metrics(call, *given, tokens.options, prediction, classes)


@compiled(_WITH_LOG_PROB.name)
def _log_prob_and_entropy(settings: HeadSettings, *arguments: Any) -> tuple[Array, Array]:
    def both(call: Call, operands: Operands) -> tuple[None, tuple[Array, Array]]:
        labels, inverse_temperature = operands.tokens.labels, operands.tokens.inverse_temperature
        assert labels is not None
        local, _ = projected_statistics(Summary(settings.head(call), WITH_MEAN_GAP), operands)
        values = whole_rows(call, WITH_MEAN_GAP, local, inverse_temperature, labels)
        return None, label_log_prob_and_entropy(values, inverse_temperature, labels)

    call, batch = _batch(_WITH_LOG_PROB, settings, *arguments)
    return on_token_shards(both, call, batch, masked_is_padding=False)[1]
