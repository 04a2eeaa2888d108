"""Integer labels, and the arguments that go with them."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments.arrays import (
    as_array,
    as_floats,
    as_int32,
    as_mask,
    broadcast_shape,
    with_rank,
)
from jaxact._arguments.calls import Settings
from jaxact._arguments.logits import Rows
from jaxact._arguments.options import CLASS_WEIGHTS, GAMMA, LABEL_SMOOTHING, TOKEN_WEIGHTS, Z_LOSS
from jaxact._dispatch.call import Call, RowFunction
from jaxact._rows.records import Logits, LossOptions
from jaxact_kernels.maths.precision import working_dtype


class LabelOptions(NamedTuple):
    """The options of a function of labels, as `Option.checked` returns them."""

    ignore_index: Any
    temperature: Any
    soft_cap: Any
    label_smoothing: Any = None
    z_loss: Any = None
    class_weights: Any = None
    token_weights: Any = None
    gamma: Any = None

    def per_row(self, rows: Rows) -> LossOptions:
        return LossOptions(
            rows.row_option(LABEL_SMOOTHING, self.label_smoothing),
            rows.row_option(Z_LOSS, self.z_loss),
            rows.row_option(TOKEN_WEIGHTS, self.token_weights),
            rows.row_option(GAMMA, self.gamma),
        )

    def per_class(self, rows: Rows) -> Array | None:
        weights = CLASS_WEIGHTS.as_array(self.class_weights, working_dtype(rows.dtype))
        return rows.per_class(CLASS_WEIGHTS.name, weights)


class LabelOperands(NamedTuple):
    logits: Logits
    label: Array  # negative for every kind of padding but a masked class
    class_weights: Array | None
    options: LossOptions


def as_labels(labels: ArrayLike, ignore_index: ArrayLike | None) -> Array:
    """Labels as int32, with -1 for `ignore_index`."""
    array = as_array("labels", labels)
    if jnp.issubdtype(array.dtype, jnp.inexact):
        raise TypeError(
            f"`labels` must be integer class indices; got {array.dtype}. For one-hot or soft "
            "labels, use softmax_cross_entropy."
        )
    if ignore_index is None:
        return as_int32(array)
    ignored = as_array("ignore_index", ignore_index)
    if ignored.ndim or not jnp.issubdtype(ignored.dtype, jnp.integer):
        raise TypeError(
            f"`ignore_index` must be one integer; got {ignored.dtype} of shape {ignored.shape}."
        )
    return jnp.where(as_int32(array) == as_int32(ignored), -1, as_int32(array))


def label_operands(
    function: RowFunction,
    settings: Settings,
    logits: ArrayLike,
    labels: ArrayLike,
    where: ArrayLike | None,
    options: LabelOptions,
) -> tuple[Call, LabelOperands]:
    """The call and operands of a function of logits and integer labels, with one class axis."""
    x, label = as_floats("logits", logits), as_labels(labels, options.ignore_index)
    call = settings.call(function, x.ndim)
    if call.axis_name and len(call.axes) > 1:
        raise ValueError(
            f"With `axis_name`, {function.name} takes one class axis, since it cannot tell which "
            f"of {settings.axis} is split. Reshape each shard's classes into one axis."
        )
    mask = class_or_example_mask(where, Rows(call, x.shape, x.dtype))
    shape = broadcast_shape({"logits": x, "where": mask})
    expected = tuple(shape[axis] for axis in range(-len(shape), 0) if axis not in call.axes)
    fits = all(n == m or 1 in (n, m) for n, m in zip(label.shape, expected, strict=False))
    if not fits or label.ndim not in (0, len(expected)):
        raise ValueError(
            f"`labels` must have the shape of `logits` without its class axis, {expected}; got "
            f"{label.shape}. For one-hot labels, use softmax_cross_entropy."
        )
    label = jnp.expand_dims(with_rank(label, len(expected)), call.axes)
    rows = Rows(call, jnp.broadcast_shapes(shape, label.shape), x.dtype)
    label = jnp.broadcast_to(label, call.row_shape(rows.shape))
    if mask is not None and not call.axis_name and mask.shape == call.row_shape(mask.shape):
        label, mask = jnp.where(mask, label, -1), None
    operands = LabelOperands(
        rows.logits(x, mask, options.temperature, options.soft_cap),
        label,
        options.per_class(rows),
        options.per_row(rows),
    )
    return (call, operands) if len(call.axes) == 1 else _one_class_axis(rows, operands)


def class_or_example_mask(where: ArrayLike | None, rows: Rows) -> Array | None:
    """The mask. One without the class axes masks examples, as in optax."""
    mask, rank = as_mask(where), len(rows.shape)
    if mask is None or mask.ndim > rank - len(rows.call.axes):
        return with_rank(mask, rank)
    try:
        return rows.per_row("where", mask)
    except ValueError as error:
        index = ", ".join(":" if axis in rows.call.axes else "None" for axis in range(-rank, 0))
        raise ValueError(
            f"{error} Without the class axis it masks examples; to mask classes, give it the rank "
            f"of the logits, as in `where[{index}]`."
        ) from None


def _one_class_axis(rows: Rows, operands: LabelOperands) -> tuple[Call, LabelOperands]:
    """Several class axes as one, so that a label is an index into them in row-major order."""
    axes, rank = rows.call.axes, len(rows.shape)
    first, sizes = rank - len(axes), tuple(rows.shape[axis] for axis in axes)

    def flatten(value: Array) -> Array:
        moved = jnp.moveaxis(value, axes, range(first, rank))
        if any(size != 1 for size in moved.shape[first:]):
            moved = jnp.broadcast_to(moved, moved.shape[:first] + sizes)
        return moved.reshape(*moved.shape[:first], math.prod(moved.shape[first:]))

    return dataclasses.replace(rows.call, axes=(-1,)), jax.tree.map(flatten, operands)
