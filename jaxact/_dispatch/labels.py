"""Reading a row at its label, and the vmap rule for rows that many labels share."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from jaxact._dispatch.call import Call
from jaxact._dispatch.operation import Operation

_STATISTICS = {"max", "uncapped_max", "rest", "mean_gap"}


def holds_label(values: Array, column: Array, call: Call) -> Array:
    """Whether this device holds each row's labelled class."""
    return (column >= 0) & (column < values.shape[call.axes[0]])


def at_label(values: Array, column: Array, call: Call) -> Array:
    """Each row's value at its label, or zero if this device does not hold that class."""
    (axis,), held = call.axes, holds_label(values, column, call)
    if values.shape[axis] == 0:
        return jnp.sum(values, axis, values.dtype, keepdims=True)
    found = jnp.take_along_axis(values, jnp.where(held, column, 0), axis, mode="promise_in_bounds")
    return jnp.where(held, found, jnp.zeros((), values.dtype))


def maps_only_labels(operation: Operation, mapped: set[str]) -> bool:
    """Whether the `mapped` operands make this a tangent of rows that many labels share."""
    return operation.transposed and "label" in mapped and mapped <= {"label", "kept", *_STATISTICS}


def tangents_for_many_labels(
    bind: Callable[[Operation, Sequence[Array]], Sequence[Array]],
    operation: Operation,
    arguments: Sequence[Array],
) -> list[Array]:
    """The rows are reduced once, and each label reads only its own class."""
    operands, call = dict(zip(operation.names, arguments, strict=True)), operation.call
    label, kept = operands["label"], operands["kept"]
    shared = operands | {"kept": jnp.any(kept, 0, keepdims=True)}
    shared["label"] = jnp.full_like(label[:1], -1)
    # Each copy has the same statistics, but only one that is kept passes their derivatives on.
    first_kept = jnp.argmax(kept, 0, keepdims=True)
    for name in _STATISTICS & set(operands):
        shared[name] = jnp.take_along_axis(operands[name], first_kept, 0)

    own = {
        name: at_label(value, label, call) if value.shape[call.axes[0]] > 1 else value
        for name, value in operands.items()
    }
    own["label"] = jnp.where(holds_label(operands["x"], label, call), 0, jnp.full_like(label, -1))
    of_rows, of_labels = bind(operation, [*shared.values()]), bind(operation, [*own.values()])
    return [
        of_label if slot.name == "label_cotangent" else jnp.broadcast_to(of_row, of_label.shape)
        for slot, of_row, of_label in zip(operation.outputs, of_rows, of_labels, strict=True)
    ]
