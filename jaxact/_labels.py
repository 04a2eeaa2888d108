"""Integer labels: their arguments, and which examples are padding."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments import (
    Axis,
    AxisName,
    Call,
    Options,
    as_array,
    as_floats,
    as_mask,
    broadcast_shape,
    filled,
    new_call,
    per_row,
    row_options,
    row_shape,
    with_rank,
)
from jaxact._options import as_option
from jaxact._sharding import shard_count, shard_index, shard_total
from jaxact_kernels.maths.program import CLASS_OPERANDS, Tile, working_dtype


def as_labels(labels: ArrayLike) -> Array:
    """Labels as int32. One that is too large for that stays too large for any row."""
    array = as_array("labels", labels)
    if jnp.issubdtype(array.dtype, jnp.inexact):
        raise TypeError(
            f"`labels` must be integer class indices; got {array.dtype}. For one-hot or soft "
            "labels, use softmax_cross_entropy."
        )
    if array.dtype.itemsize >= 4 and array.dtype != jnp.int32:
        array = jnp.clip(array, max(-1, jnp.iinfo(array.dtype).min), jnp.iinfo(jnp.int32).max)
    return array.astype(jnp.int32)


def label_operands(
    name: str,
    logits: ArrayLike,
    labels: ArrayLike,
    where: ArrayLike | None,
    options: Options,
    axis: Axis,
    implementation: str,
    axis_name: AxisName,
) -> tuple[Call, Tile]:
    """The call and operands of a function of logits and integer labels, with one class axis."""
    x, label = as_floats("logits", logits), as_labels(labels)
    call = new_call(name, axis, x.ndim, implementation, axis_name)
    mask = class_or_example_mask(where, x.shape, call)
    shape = broadcast_shape({"logits": x} | mask)
    rows = tuple(shape[each] for each in range(-len(shape), 0) if each not in call.axes)
    fits = all(n == m or 1 in (n, m) for n, m in zip(label.shape, rows, strict=False))
    if not fits or label.ndim not in (0, len(rows)):
        raise ValueError(
            f"`labels` must have the shape of `logits` without its class axis, {rows}; got "
            f"{label.shape}. For one-hot labels, use softmax_cross_entropy."
        )
    label = jnp.expand_dims(with_rank(label, len(rows)), call.axes)
    shape = jnp.broadcast_shapes(shape, label.shape)
    operands = {"x": filled(x, shape), "label": jnp.broadcast_to(label, row_shape(shape, call))}
    for value in mask.values():
        value = with_rank(value, len(shape))
        by_class = any(value.shape[each] > 1 for each in call.axes) or call.axis_name
        operands["where" if by_class else "examples"] = value
    operands |= loss_options(options, shape, x.dtype, call)
    return _one_class_axis(call, operands, shape)


def class_or_example_mask(where: ArrayLike | None, shape: tuple[int, ...], call: Call) -> Tile:
    """The "where" operand. One of lower rank than the logits masks examples, as in optax."""
    mask = as_mask(where)
    if not mask or mask["where"].ndim >= len(shape):
        return mask
    if mask["where"].ndim > len(shape) - len(call.axes):
        return {"where": with_rank(mask["where"], len(shape))}
    try:
        return {"where": per_row("where", mask["where"], shape, call)}
    except ValueError as error:
        raise ValueError(
            f"{error} Without the class axis it masks examples; to mask classes, give it the rank "
            "of the logits, as in `where[None, :]`."
        ) from None


def loss_options(options: Options, shape: tuple[int, ...], dtype: jnp.dtype, call: Call) -> Tile:
    """The per-row options, and the class weights as "weights"."""
    rest = dict(options)
    if (weights := rest.pop("class_weights", None)) is None:
        return row_options(rest, shape, dtype, call)
    weights = as_option("class_weights", weights, working_dtype(dtype))
    weights = class_vector("class_weights", weights, shape, call)
    return row_options(rest, shape, dtype, call) | {"weights": weights}


def _one_class_axis(call: Call, operands: Tile, shape: tuple[int, ...]) -> tuple[Call, Tile]:
    """Several class axes as one, so that a label is an index into them in row-major order."""
    if len(call.axes) == 1:
        return call, operands
    first, sizes = len(shape) - len(call.axes), tuple(shape[axis] for axis in call.axes)

    def flatten(name: str, value: Array) -> Array:
        moved = jnp.moveaxis(value, call.axes, range(first, len(shape)))
        if name in CLASS_OPERANDS:
            moved = jnp.broadcast_to(moved, moved.shape[:first] + sizes)
        return moved.reshape(*moved.shape[:first], math.prod(moved.shape[first:]))

    flat = {name: flatten(name, value) for name, value in operands.items()}
    return dataclasses.replace(call, axes=(-1,)), flat


def class_vector(name: str, value: Array, shape: tuple[int, ...], call: Call) -> Array:
    """`value`, which has one entry per class, laid along the class axes of `shape`."""
    sizes = tuple(shape[axis] for axis in call.axes)
    if value.shape not in (sizes, (math.prod(sizes),)):
        raise ValueError(
            f"`{name}` must have one value per class, shape {sizes}; got shape {value.shape}."
            + " With `axis_name`, shard it like the classes." * bool(call.axis_name)
        )
    laid = with_rank(value.reshape(sizes), len(shape))
    return jnp.moveaxis(laid, range(-len(sizes), 0), call.axes)


def at_label(values: Array, label: Array, call: Call) -> Array:
    """Each row's value at its label, or zero if this device does not hold that class."""
    (axis,) = call.axes
    held = (label >= 0) & (label < values.shape[axis])
    if values.shape[axis] == 0:
        return jnp.sum(values, axis, values.dtype, keepdims=True)
    found = jnp.take_along_axis(values, jnp.where(held, label, 0), axis, mode="promise_in_bounds")
    return jnp.where(held, found, jnp.zeros((), values.dtype))


def locate_labels(call: Call, operands: Tile, classes: int) -> Tile:
    """The operands with "label" counted from this device's first class, and what follows from it.

    "keep" is False for padding, "stray" is True past the last class, and "label_weight" is the
    weight of the label's class.
    """
    tile = dict(operands)
    label = tile["label"]
    stray = label >= classes * shard_count(call)
    if call.axis_name:
        tile["label"] = jnp.maximum(label, -1) - shard_index(call) * classes
    keep = (label >= 0) & tile.pop("examples", True)
    if "where" in tile:
        (axis,) = call.axes
        sizes = list(tile["where"].shape)
        sizes[axis] = classes
        allowed = at_label(jnp.broadcast_to(tile["where"], sizes), tile["label"], call)
        keep &= stray | (shard_total(allowed.astype(jnp.int32), call) > 0)
    if "weights" in tile:
        tile["label_weight"] = shard_total(at_label(tile["weights"], tile["label"], call), call)
        if "label_smoothing" not in tile:
            del tile["weights"]  # nothing else reads them
    return tile | {"keep": keep, "stray": stray & keep}
