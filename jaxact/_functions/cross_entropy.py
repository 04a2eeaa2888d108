"""Softmax cross-entropy for integer labels."""

import functools
from typing import Any, Literal, overload

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments.calls import Axis, AxisName, Settings, compiled, settings_for
from jaxact._arguments.labels import (
    LabelOperands,
    LabelOptions,
    label_operands,
)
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
from jaxact._rows.label_losses import label_loss, loss_statistics
from jaxact._rows.labels import locate_labels
from jaxact._rows.metrics import TokenMetrics, local_prediction, token_metrics
from jaxact._rows.sharding import on_shards
from jaxact._rows.statistics import statistics

_INTEGER = RowFunction("softmax_cross_entropy_with_integer_labels")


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
    """`-log_softmax(logits)[label]` for each example.

    A negative label, or one on a masked class, is padding: its loss and gradient are 0. A label
    on a `-inf` logit gives `+inf`. A label past the last class gives NaN, and no gradient. The
    other arguments are those of `softmax`.

    Args:
        logits: Unnormalised log-probabilities.
        labels: Class indices, shaped like `logits` without `axis`; global ones with `axis_name`.
        where: False removes a class. Without the class axis, it masks examples.
        ignore_index: One more label that is padding, such as the void label 255.
        label_smoothing: The share of each label that is spread over the possible classes.
        z_loss: Adds `z_loss * logsumexp**2`.
        class_weights: One weight per class, as `weight` in PyTorch's `cross_entropy`.
        temperature: Positive; a scalar or one value per row.
        return_aux: Whether to return `(loss, TokenMetrics)`, for logging.

    Returns:
        One loss per example, in at least float32; with `return_aux`, that and the `TokenMetrics`.

    Raises:
        ValueError: If shapes do not fit, or an option is out of range.
        TypeError: If `labels` are not integers.

    Examples:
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


@compiled(_INTEGER.name)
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
