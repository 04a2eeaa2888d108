"""Row reductions spelled for XLA's CPU back end.

It fuses a long reduction with nothing but plain arithmetic, so terms with a select in them would
be written to memory. A short reduction with a reducer of its own fuses with anything, and is
vectorised if it does not run along adjacent elements. So a row is first folded eightfold.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import mlir

from jaxact._sharding import is_auto_partitioned

_FOLDS, _MOST_TERMS = 8, 3  # as much as LLVM unrolls
_VECTOR = 8
_LONG_ROW = 1024
# Under this many elements the plain spelling serves: it compiles sooner and makes fewer loops.
WORTH_RESPELLING = 2**12


def applies(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether an operation is large, of a known shape, and whole on one device."""
    types: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    if any(jax.export.is_symbolic_dim(each.size) or any(each.sharding.spec) for each in types):
        return False
    return max(each.size for each in types) >= WORTH_RESPELLING and not is_auto_partitioned(ctx)


def sums(terms: Sequence[Array], axes: tuple[int, ...]) -> list[Array]:
    """Each term summed over `axes`."""
    if len(terms) > _MOST_TERMS:
        half = len(terms) // 2
        return sums(terms[:half], axes) + sums(terms[half:], axes)
    shape = terms[0].shape
    axis = max(axes, key=shape.__getitem__) % len(shape)

    def fold(start: int, folds: int, lanes: int) -> list[Array]:
        parts = [jax.lax.slice_in_dim(t, start, start + folds * lanes, axis=axis) for t in terms]
        folded = jax.lax.reduce(
            [part.reshape(*shape[:axis], folds, lanes, *shape[axis + 1 :]) for part in parts],
            [np.zeros((), term.dtype) for term in terms],
            # With `add` as its reducer, XLA would treat a single sum as a long one after all.
            lambda left, right: [a - (-b) for a, b in zip(left, right, strict=True)],
            [axis],
        )
        return [jnp.sum(each, axes, keepdims=True) for each in folded]

    pieces = [fold(*piece) for piece in _pieces(shape[axis])]
    return [functools.reduce(operator.add, results) for results in zip(*pieces, strict=True)]


def stored_sums(terms: Sequence[Array], axes: tuple[int, ...]) -> list[Array]:
    """`sums` for terms that are too much code to unroll: each is written to memory first."""
    return [jnp.sum(vectorised(opaque(term)), axes, keepdims=True) for term in terms]


def _pieces(width: int) -> Iterator[tuple[int, int, int]]:
    """The start, folds and lanes of pieces that cover a row; if it is short, in whole vectors."""
    start = 0
    while size := width - start:
        if size >= _LONG_ROW:
            folds, lanes = _FOLDS, size // _FOLDS
        elif (vectors := size // _VECTOR) >= 2:
            folds = max(range(2, _FOLDS + 1), key=lambda k: (vectors // k * k, k))
            lanes = vectors // folds * _VECTOR
        else:
            folds, lanes = min(size, 5), 1  # vectorised across rows instead
        yield start, folds, lanes
        start += folds * lanes


def vectorised(value: Array) -> Array:
    """A result that depends on per-row values, computed in a shape that LLVM vectorises."""
    if _VECTOR <= value.shape[-1] < 2 * _VECTOR:
        return jnp.moveaxis(jax.lax.optimization_barrier(jnp.moveaxis(value, -1, 0)), 0, -1)
    return flat_if_short(value)


def flat_if_short(value: Array) -> Array:
    """`value`, computed by a flat loop if its rows are too short for LLVM to vectorise."""
    if value.shape[-1] >= 2 * _VECTOR:
        return value
    return jax.lax.optimization_barrier(value.reshape(-1)).reshape(value.shape)


def opaque(value: Array) -> Array:
    """`value`, behind a select. XLA's reduction library takes no select, so it stops there.

    Otherwise it takes over the arithmetic on either side, and has the operands written to memory.
    """
    return jnp.where(value != value, jnp.nan, value)
