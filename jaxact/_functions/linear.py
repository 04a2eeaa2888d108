"""The language-model head: projection and loss together, never holding all the logits."""

import math
import numbers
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jaxact._arguments.arrays import with_rank
from jaxact._arguments.calls import AxisName, Settings, compiled, settings_for
from jaxact._arguments.head import head_arguments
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
from jaxact._rows.head import (
    Head,
    HeadOperands,
    projected_statistics,
    projected_total,
    token_losses,
)
from jaxact._rows.label_losses import label_log_prob_and_entropy, loss_statistics
from jaxact._rows.statistics import WITH_MEAN_GAP, whole_rows
from jaxact._rows.token_shards import for_each_token, sum_over_tokens
from jaxact_kernels.maths.precision import working_dtype
from jaxact_kernels.maths.statistics import Statistics

_CROSS_ENTROPY = RowFunction("linear_softmax_cross_entropy", makes_logits=True)
_WITH_LOG_PROB = RowFunction("linear_log_prob_and_entropy", makes_logits=True)


def linear_softmax_cross_entropy(
    hidden: ArrayLike,
    weights: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    token_weights: ArrayLike | None = None,
    reduction: Literal["none", "sum", "mean"] = "none",
    precision: PrecisionLike = None,
    chunk_size: int | None = None,
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    label_smoothing: ArrayLike = ZERO,
    z_loss: ArrayLike = ZERO,
    class_weights: ArrayLike | None = None,
    temperature: ArrayLike = ONE,
    soft_cap: ArrayLike | None = None,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array:
    """The integer-label cross-entropy of `hidden @ weights + bias`, one chunk of tokens at a time.

    Logits and gradient sums are at least float32. Labels, padding and the remaining options are
    as in `softmax_cross_entropy_with_integer_labels`.

    Args:
        hidden: Shape `(..., features)`.
        weights: Shape `(features, classes)`; for tied embeddings, `embedding.T`.
        labels: Class indices of shape `(...)`.
        bias: Shape `(classes,)`.
        token_weights: A factor on each token's loss. With 0, the label may be anything.
        reduction: "mean" divides the sum by that of token weight times class weight over the
            tokens that are not padding, and is 0 if that is. Under `jax.grad`, "sum" and "mean"
            take three matrix products where "none" takes four.
        precision: That of the matrix products, as in `jax.lax.dot`.
        chunk_size: The most tokens in a chunk. By default a chunk has up to 2**26 logits.
        where: Shape `(classes,)`; False removes a class, such as one that pads the vocabulary.

    >>> hidden, weights = jnp.ones((3, 8)), jnp.zeros((8, 100))
    >>> print(jaxact.linear_softmax_cross_entropy(hidden, weights, jnp.array([4, 7, -100])))
    [4.605 4.605 0.   ]
    """
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"`reduction` must be 'none', 'sum' or 'mean'; got {reduction!r}.")
    options = LabelOptions(
        ignore_index,
        TEMPERATURE.checked(temperature),
        SOFT_CAP.checked(soft_cap),
        LABEL_SMOOTHING.checked(label_smoothing),
        Z_LOSS.checked(z_loss),
        CLASS_WEIGHTS.checked(class_weights),
        TOKEN_WEIGHTS.checked(token_weights),
    )
    settings = _HeadSettings(
        settings_for(hidden, -1, implementation, axis_name), precision, _checked_size(chunk_size)
    )
    return _cross_entropy((settings, reduction), hidden, weights, labels, bias, where, options)


def linear_log_prob_and_entropy(
    hidden: ArrayLike,
    weights: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    precision: PrecisionLike = None,
    chunk_size: int | None = None,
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

    >>> hidden, weights = jnp.ones((2, 8)), jnp.zeros((8, 100))
    >>> print(*jaxact.linear_log_prob_and_entropy(hidden, weights, jnp.array([4, -1])))
    [-4.605  0.   ] [4.605 0.   ]
    """
    options = LabelOptions(
        ignore_index, TEMPERATURE.checked(temperature), SOFT_CAP.checked(soft_cap)
    )
    settings = _HeadSettings(
        settings_for(hidden, -1, implementation, axis_name), precision, _checked_size(chunk_size)
    )
    return _log_prob_and_entropy(settings, hidden, weights, labels, bias, where, options)


class _HeadSettings(NamedTuple):
    rows: Settings
    precision: PrecisionLike
    chunk_size: int | None

    def head(self, call: Call, program: Statistics) -> Head:
        return Head(call, program, self.precision, self.chunk_size)


def _checked_size(chunk_size: int | None) -> int | None:
    if chunk_size is None:
        return None
    if not isinstance(chunk_size, numbers.Integral) or chunk_size < 1:
        raise ValueError(f"`chunk_size` must be a positive static int or None; got {chunk_size!r}.")
    return int(chunk_size)


@compiled
def _cross_entropy(static: tuple[_HeadSettings, str], *arguments: Any) -> Array:
    settings, reduction = static
    call, batch = head_arguments(_CROSS_ENTROPY, settings.rows, *arguments)
    program = loss_statistics(batch.options)

    def losses(call: Call, operands: HeadOperands) -> Array:
        head = settings.head(call, program)
        return token_losses(head, operands.tokens, projected_statistics(head, operands))

    def total(call: Call, operands: HeadOperands) -> Array:
        # With the classes sharded, a token's loss is not known until all its chunks are done.
        if call.axis_name:
            return losses(call, operands)
        return projected_total(settings.head(call, program), operands)

    if reduction == "none":
        return for_each_token(losses, call, batch)
    if reduction == "mean":
        # Divided beforehand, so that the gradients need no second array to be scaled into.
        weight = sum_over_tokens(_token_weight, call, batch)
        factor = with_rank(1.0 / jnp.where(weight == 0.0, 1.0, weight), batch.label.ndim)
        batch = batch._replace(mean_factor=jnp.where(weight == 0.0, 0.0, factor))
    return sum_over_tokens(total, call, batch)


def _token_weight(_: Call, operands: HeadOperands) -> Array:
    tokens = operands.tokens
    factors = jax.tree.leaves((tokens.options.token_weights, tokens.labels.weight))
    one = jnp.ones((), working_dtype(tokens.hidden.dtype))
    return math.prod((jnp.where(tokens.labels.kept, f, 0.0) for f in [one, *factors]), start=one)


@compiled
def _log_prob_and_entropy(settings: _HeadSettings, *arguments: Any) -> tuple[Array, Array]:
    def both(call: Call, operands: HeadOperands) -> tuple[Array, Array]:
        _, labels, inverse_temperature, *_ = operands.tokens
        local = projected_statistics(settings.head(call, WITH_MEAN_GAP), operands)
        values = whole_rows(call, WITH_MEAN_GAP, local, inverse_temperature, labels)
        return label_log_prob_and_entropy(values, inverse_temperature, labels)

    call, batch = head_arguments(_WITH_LOG_PROB, settings.rows, *arguments)
    return for_each_token(both, call, batch, masked_is_padding=False)
