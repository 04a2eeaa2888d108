"""`OnlineSoftmax`: the kernels' running state, as a public pytree."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxact._arguments import (
    Axis,
    AxisName,
    as_floats,
    broadcast_shape,
    per_row,
    row_operands,
    same_precision,
    static,
)
from jaxact._derivatives import recomputed
from jaxact._settings import Implementation
from jaxact._sharding import on_shards
from jaxact._statistics import NORMALISER, log_normaliser, statistics
from jaxact_kernels.maths.logits import Classes, is_confident, is_empty, logits, probabilities
from jaxact_kernels.maths.program import Tile, lowest, merge, narrow, pinned, working_dtype


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OnlineSoftmax:
    """The softmax normaliser of the classes seen so far: `exp(max) * (1 + rest)` for each row.

    Build states from chunks of logits and merge them in any order. The state is at least
    float32, differentiable, and fit to be a `scan` carry. The edge cases are those of `softmax`
    and `logsumexp`.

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
        """The state of one chunk, shaped like `x` without `axis`. Arguments as for `softmax`."""
        return _from_logits(x, where, static(axis), implementation, axis_name)

    @staticmethod
    def empty(shape: int | Sequence[int], dtype: DTypeLike = jnp.float32) -> "OnlineSoftmax":
        """The state of no classes, for rows of this shape and logits of this dtype."""
        rest = jnp.full(shape, -1.0, working_dtype(dtype))
        return OnlineSoftmax(jnp.full_like(rest, lowest(rest)), rest)

    @jax.jit
    def merge(self, other: "OnlineSoftmax") -> "OnlineSoftmax":
        """The state of the classes of both."""
        if not isinstance(other, OnlineSoftmax):
            raise TypeError("`other` must be a state; make one with OnlineSoftmax.from_logits.")
        shape = broadcast_shape({"self": self.max, "other": other.max})

        def stacked(*pair: Array) -> Array:
            return jnp.stack([jnp.broadcast_to(each, shape) for each in same_precision(*pair)])

        both = NORMALISER.resume(vars(jax.tree.map(stacked, self, other)))
        maximum = functools.partial(jnp.max, axis=0, keepdims=True)
        state = merge(
            NORMALISER, {}, both, maximum, functools.partial(jnp.sum, axis=0, keepdims=True)
        )
        return jax.tree.map(lambda value: value[0], OnlineSoftmax(**NORMALISER.finish({}, state)))

    @jax.jit
    def logsumexp(self) -> Array:
        """The logsumexp of the classes seen so far."""
        return log_normaliser(vars(self))

    def normalize(self, x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
        """`exp(x - logsumexp)` in the dtype of `x`: a chunk's share of the whole softmax.

        `x` is a chunk that this state has absorbed, with its `axis` and `where`, or the logsumexp
        of such chunks.
        """
        return _normalize(self, x, where, static(axis))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _from_logits(
    x: ArrayLike, where: ArrayLike | None, axis: Axis, implementation: str, axis_name: AxisName
) -> OnlineSoftmax:
    arrays = {"x": ("x", as_floats("x", x))}
    call, operands = row_operands(
        "OnlineSoftmax", arrays, where, {}, axis, implementation, axis_name
    )
    values = on_shards(statistics, call, operands)
    return OnlineSoftmax(**{name: value.squeeze(call.axes) for name, value in values.items()})


@recomputed
def _share(operands: Tile) -> Array:
    tile = jax.tree.map(pinned, operands)
    x = logits(tile)
    live = (x != -jnp.inf) & ~is_empty(tile["rest"])
    # Only an exact match is the winner: `x` may be a logsumexp, which lies a little above it.
    winner = (x == tile["max"]) & is_confident(tile["rest"])
    gap = jnp.where(live & ~winner, x, 0.0) - jnp.where(live & ~winner, tile["max"], 0.0)
    return probabilities(tile, Classes(live, winner, gap, jnp.where(live, jnp.exp(gap), 0.0)))


@functools.partial(jax.jit, static_argnums=3)
def _normalize(state: OnlineSoftmax, x: ArrayLike, where: ArrayLike | None, axis: Axis) -> Array:
    x = as_floats("x", x)
    call, operands = row_operands("OnlineSoftmax", {"x": ("x", x)}, where, {}, axis, "xla", None)
    shape = operands["x"].shape
    operands |= {name: per_row("self", value, shape, call) for name, value in vars(state).items()}
    names = ("x", "max", "rest")
    operands |= zip(names, same_precision(*map(operands.__getitem__, names)), strict=True)
    return narrow(_share(operands), x.dtype)
