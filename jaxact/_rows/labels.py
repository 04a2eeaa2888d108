"""Where each integer label lies, and which examples are padding."""

import jax.numpy as jnp
from jax import Array

from jaxact._dispatch.call import Call
from jaxact._dispatch.labels import at_label
from jaxact._rows.records import Labels
from jaxact._rows.sharding import shard_count, shard_index, shard_total


def locate_labels(
    call: Call,
    label: Array,
    classes: int,
    where: Array | None,
    class_weights: Array | None = None,
    masked_is_padding: bool = True,
) -> Labels:
    """The labels as seen from a device with so many `classes`. A negative one is padding."""
    counts, past_end = label >= 0, label >= classes * shard_count(call)
    column = jnp.maximum(label, -1) - shard_index(call) * classes if call.axis_name else label
    on_masked_class = None
    if where is not None:
        (axis,), sizes = call.axes, list(where.shape)
        sizes[axis] = classes
        # Two counts in one collective: the label's own class, and the shards with a class left.
        is_allowed = at_label(jnp.broadcast_to(where, sizes), column, call)
        has_class = jnp.any(where, axis, keepdims=True)
        both = shard_total(is_allowed.astype(jnp.int32) + 2 * has_class.astype(jnp.int32), call)
        counts &= both > 0
        on_masked_class = (both % 2 == 0) & ~past_end
        if masked_is_padding:
            counts, on_masked_class = counts & ~on_masked_class, None
    weight = None
    if class_weights is not None:
        weight = shard_total(at_label(class_weights, column, call), call)
    return Labels(column, counts & ~past_end, counts & past_end, on_masked_class, weight)


def locate_positives(call: Call, positives: Array, classes: int, counts: Array) -> Labels:
    """`locate_labels` for a list of classes in each row, which is padding unless it `counts`."""
    past_end = jnp.any(positives >= classes * shard_count(call), -1, keepdims=True)
    columns = jnp.maximum(positives, -1) - shard_index(call) * classes
    return Labels(columns, counts & ~past_end, counts & past_end, None, None)
