"""Softmax cross-entropy, for dense and for integer labels."""

import functools
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments.arrays import as_floats, same_precision, with_rank
from jaxact._arguments.calls import Axis, AxisName, Settings, compiled, settings_for
from jaxact._arguments.labels import (
    LabelOperands,
    LabelOptions,
    class_or_example_mask,
    label_operands,
)
from jaxact._arguments.logits import rows_of
from jaxact._arguments.options import (
    CLASS_WEIGHTS,
    LABEL_SMOOTHING,
    ONE,
    SOFT_CAP,
    TEMPERATURE,
    Z_LOSS,
    ZERO,
)
from jaxact._dispatch.call import Call, RowFunction
from jaxact._dispatch.settings import Implementation
from jaxact._rows.composed import from_normalised, log_softmax_of
from jaxact._rows.label_losses import label_loss, loss_statistics, weighted_cross_entropy
from jaxact._rows.labels import locate_labels
from jaxact._rows.metrics import TokenMetrics, local_prediction, token_metrics
from jaxact._rows.records import Logits
from jaxact._rows.sharding import on_shards, shard_total
from jaxact._rows.statistics import statistics
from jaxact_kernels.maths.logits import masked
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.precision import widen
from jaxact_kernels.maths.statistics import Statistics, Weighting

_DENSE = RowFunction("softmax_cross_entropy")
_INTEGER = RowFunction("softmax_cross_entropy_with_integer_labels")


def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array:
    """`-sum(labels * log_softmax(logits))` for each example, in at least float32.

    A zero label on a `-inf` logit contributes 0; a positive one makes the loss `+inf`.

    Args:
        logits: Unnormalised log-probabilities.
        labels: One-hot or soft labels, which broadcast against `logits`.
        where: False removes a class with its label. Without the class axis, it masks examples.
        axis, implementation, axis_name: As for `softmax`.

    >>> print(jaxact.softmax_cross_entropy(jnp.array([[0.0, -jnp.inf]]), jnp.array([[1.0, 0.0]])))
    [0.]
    """
    return _dense(settings_for(logits, axis, implementation, axis_name), logits, labels, where)


@compiled
def _dense(
    settings: Settings, logits: ArrayLike, labels: ArrayLike, where: ArrayLike | None
) -> Array:
    x = as_floats("logits", logits)
    x, labels = same_precision(x, as_floats("labels", labels, beside=x))
    remedy = "For class indices, use softmax_cross_entropy_with_integer_labels."
    arrays = {"logits": x, "labels": labels}
    where = class_or_example_mask(where, rows_of(_DENSE, settings, arrays, remedy))
    rows = rows_of(_DENSE, settings, arrays | {"where": where})
    operands = rows.logits(x, where), with_rank(labels, len(rows.shape))
    is_shared = operands[0].x.shape != rows.shape
    body = _dense_on_shared_logits if is_shared else _dense_on_shard
    return on_shards(body, rows.call, operands).squeeze(rows.call.axes)


def _dense_on_shard(call: Call, operands: tuple[Logits, Array]) -> Array:
    (logits, labels), program = operands, Statistics(weighting=Weighting.LABELS)
    return weighted_cross_entropy(statistics(call, logits, program, gap_weights=labels))


def _dense_on_shared_logits(call: Call, operands: tuple[Logits, Array]) -> Array:
    """Logits that several sets of labels share are normalised once."""
    logits, labels = operands

    def loss(tile: Tile) -> Array:
        # Infinities are counted apart, so that the work for each pair is plain products.
        weights, log_p = masked(widen(labels), tile, 0.0), log_softmax_of(tile)
        impossible = log_p == -jnp.inf
        finite = _row_products(call, weights, jnp.where(impossible, 0.0, log_p))
        ruled_out = _row_products(call, weights, impossible.astype(log_p.dtype))
        infinite = jnp.where(ruled_out > 0.0, jnp.inf, jnp.where(ruled_out < 0.0, -jnp.inf, 0.0))
        return shard_total(infinite - finite, call)

    return from_normalised(loss, call, logits)


def _row_products(call: Call, left: Array, right: Array) -> Array:
    """`sum(left * right)` along the classes, as a matrix product where the rows pair up."""
    axes = list(range(left.ndim))
    rows = [axis for axis in axes if axis - left.ndim not in call.axes]
    products = jnp.einsum(left, axes, right, axes, rows, precision=jax.lax.Precision.HIGHEST)
    return jnp.expand_dims(products, call.axes)


@overload
def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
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
def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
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


def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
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
    """`-log_softmax(logits)[label]` for each example, in at least float32.

    A negative label, or one on a masked class, is padding: its loss and gradient are 0. A label
    on a `-inf` logit gives `+inf`. A label past the last class gives NaN, and no gradient.

    Args:
        logits: Unnormalised log-probabilities.
        labels: Class indices, shaped like `logits` without `axis`; global ones with `axis_name`.
        where: False removes a class. Without the class axis, it masks examples.
        ignore_index: One more label that is padding, such as the void label 255.
        label_smoothing: The share of each label that is spread over the possible classes.
        z_loss: Adds `z_loss * logsumexp**2`.
        class_weights: One weight per class, as `weight` in PyTorch's `cross_entropy`.
        soft_cap: Replaces each logit by `soft_cap * tanh(logit / soft_cap)`, before `temperature`.
        return_aux: Whether to return `(loss, TokenMetrics)`, for logging.
        axis, temperature, implementation, axis_name: As for `softmax`.

    >>> logits = jnp.array([[2.0, 0.0], [2.0, 0.0]])
    >>> print(jaxact.softmax_cross_entropy_with_integer_labels(logits, jnp.array([0, -100])))
    [0.127 0.   ]
    """
    options = LabelOptions(
        ignore_index,
        TEMPERATURE.checked(temperature),
        SOFT_CAP.checked(soft_cap),
        LABEL_SMOOTHING.checked(label_smoothing),
        Z_LOSS.checked(z_loss),
        CLASS_WEIGHTS.checked(class_weights),
    )
    settings = settings_for(logits, axis, implementation, axis_name)
    return _integer((settings, bool(return_aux)), logits, labels, where, options)


@compiled
def _integer(
    static: tuple[Settings, bool],
    logits: ArrayLike,
    labels: ArrayLike,
    where: ArrayLike | None,
    options: LabelOptions,
) -> Array | tuple[Array, TokenMetrics]:
    settings, return_aux = static
    call, operands = label_operands(_INTEGER, settings, logits, labels, where, options)
    results = on_shards(functools.partial(_integer_on_shard, return_aux), call, operands)
    return jax.tree.map(lambda each: each.squeeze(call.axes), results)


def _integer_on_shard(return_aux: bool, call: Call, operands: LabelOperands) -> Any:
    logits, label, class_weights, options = operands
    classes, inverse_temperature = logits.x.shape[call.axes[0]], logits.inverse_temperature
    labels = locate_labels(call, label, classes, logits.where, class_weights)
    program = loss_statistics(options)
    values = statistics(call, logits, program, gap_weights=class_weights, labels=labels)
    loss = label_loss(values, inverse_temperature, labels, options)
    if not return_aux:
        return loss
    local = local_prediction(call, logits)
    return loss, token_metrics(call, values, inverse_temperature, labels, options, local, classes)
