"""Softmax, log-softmax and logsumexp within segments, for graph attention and ragged batches."""

from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments.calls import AxisName, compiled
from jaxact._arguments.segments import SegmentSettings, segment_logits, segment_settings
from jaxact._dispatch.call import RowFunction
from jaxact._functions.log_softmax import log_softmax_of_rows
from jaxact._functions.softmax import softmax_of_rows
from jaxact._rows.sharding import on_shards
from jaxact._rows.statistics import log_normaliser, statistics
from jaxact_kernels.maths.precision import narrow

_SOFTMAX = RowFunction("segment_softmax")
_LOG_SOFTMAX = RowFunction("segment_log_softmax")
_LOGSUMEXP = RowFunction("segment_logsumexp")


def segment_softmax(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """`softmax` over each set of entries along axis 0 that share an id, as in `segment_sum`.

    Each segment is a row, with the edge cases of `softmax`.

    Args:
        x: The logits. Further axes, such as heads, are independent.
        segment_ids: One integer for each entry, in any order. An entry whose id is negative, or
            `num_segments` or more, is dropped as if masked.
        num_segments: How many segments there are; static.
        where: False removes an entry. Shaped like `segment_ids`, or it broadcasts to `x`.
        axis_name: The `shard_map` or `pmap` axis over which the entries are split.

    Returns:
        Probabilities like `x`, which are 0 for the dropped entries.

    Raises:
        ValueError: If shapes do not fit, or `num_segments` is negative.
        TypeError: If the ids are not integers, or `num_segments` is not a static one.

    Examples:
        >>> print(jaxact.segment_softmax(jnp.zeros(4), jnp.array([1, 0, 1, -1]), 2))
        [0.5 1.  0.5 0. ]
    """
    return _softmax(segment_settings(num_segments, axis_name), x, segment_ids, where)


def segment_log_softmax(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """`log_softmax` within each segment. The arguments are those of `segment_softmax`.

    Returns:
        Log-probabilities like `x`, which are `-inf` for the dropped entries.

    Raises:
        ValueError: As for `segment_softmax`.
        TypeError: As for `segment_softmax`.

    Examples:
        >>> print(jaxact.segment_log_softmax(jnp.zeros(4), jnp.array([1, 0, 1, -1]), 2))
        [-0.693  0.    -0.693   -inf]
    """
    return _log_softmax(segment_settings(num_segments, axis_name), x, segment_ids, where)


def segment_logsumexp(
    x: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int,
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """`logsumexp` of each segment. The arguments are those of `segment_softmax`.

    Returns:
        An array of shape `(num_segments, *x.shape[1:])`, which is `-inf` for an empty segment.

    Raises:
        ValueError: As for `segment_softmax`.
        TypeError: As for `segment_softmax`.

    Examples:
        >>> print(jaxact.segment_logsumexp(jnp.zeros(4), jnp.array([1, 0, 1, -1]), 3))
        [0.    0.693  -inf]
    """
    return _logsumexp(segment_settings(num_segments, axis_name), x, segment_ids, where)


@compiled(_SOFTMAX.name)
def _softmax(settings: SegmentSettings, *arrays: Any) -> Array:
    call, logits = segment_logits(_SOFTMAX, settings, *arrays)
    return softmax_of_rows(call, logits, logits.x.dtype)


@compiled(_LOG_SOFTMAX.name)
def _log_softmax(settings: SegmentSettings, *arrays: Any) -> Array:
    call, logits = segment_logits(_LOG_SOFTMAX, settings, *arrays)
    return log_softmax_of_rows(call, logits, logits.x.dtype)


@compiled(_LOGSUMEXP.name)
def _logsumexp(settings: SegmentSettings, *arrays: Any) -> Array:
    call, logits = segment_logits(_LOGSUMEXP, settings, *arrays)
    values = on_shards(statistics, call, logits)
    return narrow(log_normaliser(values), logits.x.dtype)[: settings.segments]
