"""Softmax cross-entropy, for dense and for integer labels."""

import functools

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments import (
    Axis,
    AxisName,
    Call,
    Options,
    as_floats,
    broadcast_shape,
    new_call,
    row_operands,
    static,
)
from jaxact._label_losses import label_loss, loss_statistics, weighted_surprise
from jaxact._labels import class_or_example_mask, label_operands, locate_labels
from jaxact._options import ONE, ZERO, given
from jaxact._settings import Implementation
from jaxact._sharding import on_shards
from jaxact._statistics import statistics
from jaxact_kernels.maths.program import Tile
from jaxact_kernels.maths.statistics import Statistics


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
    return _dense(logits, labels, where, static(axis), implementation, axis_name)


def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    label_smoothing: ArrayLike = ZERO,
    z_loss: ArrayLike = ZERO,
    class_weights: ArrayLike | None = None,
    temperature: ArrayLike = ONE,
    soft_cap: ArrayLike | None = None,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array:
    """`-log_softmax(logits)[label]` for each example, in at least float32.

    A negative label, or one on a masked class, is padding: its loss and gradient are 0. A label
    on a `-inf` logit gives `+inf`. A label past the last class gives NaN, in the gradient too.

    Args:
        logits: Unnormalised log-probabilities.
        labels: Class indices, shaped like `logits` without `axis`; global ones with `axis_name`.
        where: False removes a class. Without the class axis, it masks examples.
        label_smoothing: The share of each label that is spread over the possible classes.
        z_loss: Adds `z_loss * logsumexp**2`.
        class_weights: One weight per class, as `weight` in PyTorch's `cross_entropy`.
        soft_cap: Replaces each logit by `soft_cap * tanh(logit / soft_cap)`, before `temperature`.
        axis, temperature, implementation, axis_name: As for `softmax`.

    >>> logits = jnp.array([[2.0, 0.0], [2.0, 0.0]])
    >>> print(jaxact.softmax_cross_entropy_with_integer_labels(logits, jnp.array([0, -100])))
    [0.127 0.   ]
    """
    options = given(
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        class_weights=class_weights,
        temperature=temperature,
        soft_cap=soft_cap,
    )
    return _integer(logits, labels, where, options, static(axis), implementation, axis_name)


def _dense_on_shard(call: Call, operands: Tile) -> Array:
    return weighted_surprise(statistics(call, operands, Statistics(weighting="labels")))


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _dense(
    logits: ArrayLike,
    labels: ArrayLike,
    where: ArrayLike | None,
    axis: Axis,
    implementation: str,
    axis_name: AxisName,
) -> Array:
    name = "softmax_cross_entropy"
    arrays = {"logits": as_floats("logits", logits), "labels": as_floats("labels", labels)}
    shape = broadcast_shape(
        arrays, "For class indices, use softmax_cross_entropy_with_integer_labels."
    )
    mask = class_or_example_mask(
        where, shape, new_call(name, axis, len(shape), implementation, axis_name)
    )
    named = {"x": ("logits", arrays["logits"]), "weights": ("labels", arrays["labels"])}
    call, operands = row_operands(
        name, named, mask.get("where"), {}, axis, implementation, axis_name
    )
    return on_shards(_dense_on_shard, call, operands).squeeze(call.axes)


def _integer_on_shard(call: Call, operands: Tile) -> Array:
    row = locate_labels(call, operands, operands["x"].shape[call.axes[0]])
    return label_loss(row | statistics(call, row, loss_statistics(row)))


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _integer(
    logits: ArrayLike,
    labels: ArrayLike,
    where: ArrayLike | None,
    options: Options,
    axis: Axis,
    implementation: str,
    axis_name: AxisName,
) -> Array:
    name = "softmax_cross_entropy_with_integer_labels"
    call, operands = label_operands(
        name, logits, labels, where, options, axis, implementation, axis_name
    )
    return on_shards(_integer_on_shard, call, operands).squeeze(call.axes)
