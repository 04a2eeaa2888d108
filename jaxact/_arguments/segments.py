"""The arguments of the segment functions."""

import dataclasses
import operator
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxact._arguments.arrays import as_array, as_floats, as_int32, as_mask, with_rank
from jaxact._arguments.calls import AxisName, Settings
from jaxact._dispatch.call import Call, RowFunction
from jaxact._rows.records import Logits


class SegmentSettings(NamedTuple):
    segments: int
    axis_name: AxisName


def segment_settings(num_segments: int, axis_name: AxisName) -> SegmentSettings:
    try:
        count = operator.index(num_segments)
    except TypeError:
        raise TypeError(
            f"`num_segments` must be a static int, since it is a size; got {num_segments!r}."
        ) from None
    if count < 0:
        raise ValueError(f"`num_segments` must be at least 0; got {count}.")
    return SegmentSettings(count, axis_name)


def segment_logits(
    function: RowFunction,
    settings: SegmentSettings,
    x: ArrayLike,
    segment_ids: ArrayLike,
    where: ArrayLike | None,
) -> tuple[Call, Logits]:
    """The call and its operands, in which an entry that is dropped is masked, in segment 0."""
    x, ids, where = as_floats("x", x), as_array("segment_ids", segment_ids), as_mask(where)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"`segment_ids` must be integers; got {ids.dtype}.")
    if x.ndim == 0 or ids.shape != x.shape[:1]:
        raise ValueError(
            "`segment_ids` must have one id for each entry along axis 0 of `x`; got the shapes "
            f"{ids.shape} and {x.shape}."
        )
    others = range(1, x.ndim)
    ids = jnp.expand_dims(as_int32(ids), others)
    kept = (ids >= 0) & (ids < settings.segments)
    ids = jnp.where(kept, ids, 0)
    if where is not None:
        mask = (
            jnp.expand_dims(where, others)
            if where.shape == x.shape[:1]
            else with_rank(where, x.ndim)
        )
        fits = (own in (1, size) for own, size in zip(mask.shape, x.shape, strict=True))
        if mask.ndim != x.ndim or not all(fits):
            raise ValueError(
                f"`where` must have shape {x.shape[:1]}, or broadcast to `x`, {x.shape}; got "
                f"{where.shape}."
            )
        kept &= mask
    call = Settings(0, "auto", settings.axis_name, False, None).call(function, x.ndim)
    call = dataclasses.replace(call, segments=max(settings.segments, 1))
    return call, Logits(x, kept, segment=ids)
