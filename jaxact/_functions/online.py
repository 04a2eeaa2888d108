"""`OnlineSoftmax`: the kernels' running state, as a public pytree."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxact._arguments.arrays import as_floats, as_mask, broadcast_shape, same_precision, with_rank
from jaxact._arguments.calls import Axis, AxisName, Settings, compiled, settings_for
from jaxact._arguments.logits import as_logits, rows_of
from jaxact._dispatch.call import RowFunction
from jaxact._dispatch.settings import Implementation
from jaxact._rows.opaque_call import recomputed
from jaxact._rows.records import RowStatistics, as_tile
from jaxact._rows.sharding import on_shards
from jaxact._rows.statistics import NORMALISER, log_normaliser, statistics
from jaxact_kernels.maths.logits import Classes, is_confident, is_empty, logits, probabilities
from jaxact_kernels.maths.online import merge_differentiably
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.precision import lowest, narrow, widen_as_rounded, working_dtype

_ONLINE = RowFunction("OnlineSoftmax")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OnlineSoftmax:
    """The softmax normaliser of the classes seen so far: `exp(max) * (1 + rest)` for each row.

    Build states from chunks of logits and merge them in any order. The state is at least
    float32, differentiable, and fit to be a `scan` carry. The edge cases are those of `softmax`
    and `logsumexp`.

    Examples:
        >>> first, second = jnp.array([5.0, 2.0]), jnp.array([-1.0, 3.0])
        >>> state = jaxact.OnlineSoftmax.from_logits(first)
        >>> state = state.merge(jaxact.OnlineSoftmax.from_logits(second))
        >>> print(state.normalize(first), state.normalize(second))
        [0.842 0.042] [0.002 0.114]
    """

    max: Array
    rest: Array

    @staticmethod
    def from_logits(
        x: ArrayLike,
        axis: Axis = -1,
        where: ArrayLike | None = None,
        *,
        implementation: Implementation = "auto",
        axis_name: AxisName = None,
    ) -> "OnlineSoftmax":
        """The state of one chunk. The arguments are those of `softmax`.

        Returns:
            A state shaped like `x` without `axis`.
        """
        return _from_logits(settings_for(x, axis, implementation, axis_name), x, where)

    @staticmethod
    def empty(shape: int | Sequence[int], dtype: DTypeLike = jnp.float32) -> "OnlineSoftmax":
        """The state of no classes, for rows of this shape and logits of this dtype."""
        rest = jnp.full(shape, -1.0, working_dtype(dtype))
        return OnlineSoftmax(jnp.full_like(rest, lowest(rest)), rest)

    def merge(self, other: "OnlineSoftmax") -> "OnlineSoftmax":
        """The state of the classes of both, in either order.

        Raises:
            TypeError: If `other` is not a state.
        """
        return _merge(None, self, _checked("other", other))

    def logsumexp(self) -> Array:
        """The logsumexp of the classes seen so far."""
        return _logsumexp(None, self)

    def rescale_factor(self, earlier: "OnlineSoftmax") -> Array:
        """The share of each row's probability in the classes of a state that this one has absorbed.

        It turns a result that was normalised by `earlier` into one normalised by this state.
        """
        return _rescale_factor(None, self, _checked("earlier", earlier))

    def normalize(self, x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
        """`exp(x - logsumexp)` in the dtype of `x`: a chunk's share of the whole softmax.

        `x` is a chunk that this state has absorbed, with its `axis` and `where`, or the logsumexp
        of such chunks. That is rounded, so `rescale_factor` is more accurate.
        """
        return _normalize(settings_for(x, axis, "xla", None), self, x, where)


def _checked(name: str, state: OnlineSoftmax) -> OnlineSoftmax:
    if not isinstance(state, OnlineSoftmax):
        raise TypeError(f"`{name}` must be a state; make one with OnlineSoftmax.from_logits.")
    return state


@compiled("OnlineSoftmax.from_logits")
def _from_logits(settings: Settings, x: ArrayLike, where: ArrayLike | None) -> OnlineSoftmax:
    call, logits = as_logits(_ONLINE, settings, "x", x, where)
    values = on_shards(statistics, call, logits)
    return OnlineSoftmax(values.max.squeeze(call.axes), values.rest.squeeze(call.axes))


def _alike(first: OnlineSoftmax, second: OnlineSoftmax) -> tuple[OnlineSoftmax, OnlineSoftmax]:
    """Both states with one shape, dtype and sharding."""
    broadcast_shape({"self": first.max, "other": second.max})
    arrays = same_precision(first.max, first.rest, second.max, second.rest)
    rank = max(array.ndim for array in arrays)
    arrays = with_rank(arrays, rank)
    zeros = functools.reduce(jnp.add, map(jnp.zeros_like, arrays))
    arrays = [array + zeros for array in arrays]
    return OnlineSoftmax(*arrays[:2]), OnlineSoftmax(*arrays[2:])


@compiled("OnlineSoftmax.merge")
def _merge(_: None, first: OnlineSoftmax, second: OnlineSoftmax) -> OnlineSoftmax:
    both = jax.tree.map(lambda *pair: jnp.stack(pair), *_alike(first, second))
    maximum = functools.partial(jnp.max, axis=0, keepdims=True)
    total = functools.partial(jnp.sum, axis=0, keepdims=True)
    state = merge_differentiably(NORMALISER, {}, NORMALISER.resume(vars(both)), maximum, total)
    return jax.tree.map(lambda value: value[0], OnlineSoftmax(**NORMALISER.finish({}, state)))


@compiled("OnlineSoftmax.logsumexp")
def _logsumexp(_: None, state: OnlineSoftmax) -> Array:
    return log_normaliser(RowStatistics(state.max, state.rest))


@recomputed
def _probabilities(tile: Tile) -> Array:
    tile = jax.tree.map(widen_as_rounded, tile)
    x = logits(tile)
    live = (x != -jnp.inf) & ~is_empty(tile["rest"])
    # Only an exact match is the winner: `x` may be a logsumexp, which lies a little above it.
    winner = (x == tile["max"]) & is_confident(tile["rest"])
    gap = jnp.where(live & ~winner, x, 0.0) - jnp.where(live & ~winner, tile["max"], 0.0)
    return probabilities(tile, Classes(live, winner, gap, gap, jnp.where(live, jnp.exp(gap), 0.0)))


@compiled("OnlineSoftmax.rescale_factor")
def _rescale_factor(_: None, state: OnlineSoftmax, earlier: OnlineSoftmax) -> Array:
    state, earlier = _alike(state, earlier)
    return _probabilities(as_tile(x=earlier.max, **vars(state))) * (1.0 + earlier.rest)


@compiled("OnlineSoftmax.normalize")
def _normalize(
    settings: Settings, state: OnlineSoftmax, x: ArrayLike, where: ArrayLike | None
) -> Array:
    x, where = as_floats("x", x), as_mask(where)
    rows = rows_of(_ONLINE, settings, {"x": x, "where": where})
    wide, peak, rest = same_precision(x, state.max, state.rest)
    tile = as_tile(
        rows.logits(wide, where), max=rows.per_row("self", peak), rest=rows.per_row("self", rest)
    )
    return narrow(_probabilities(tile), x.dtype)
