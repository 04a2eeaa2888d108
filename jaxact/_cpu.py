"""Row reductions spelled for XLA's CPU back end.

It fuses a long reduction with nothing but plain arithmetic, so terms with a select in them would
be written to memory. A short reduction with a reducer of its own fuses with anything, and is
vectorised if it does not run along adjacent elements. So a row is first folded eightfold.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_FOLDS = 8  # the most that LLVM unrolls
_VECTOR = 8
_LONG_ROW = 1024
_WORTH_A_PASS = 2**14  # elements, below which fusing with the neighbours matters more


def sums(terms: Sequence[Array], axes: tuple[int, ...]) -> list[Array]:
    # With `add` as its reducer, XLA would treat a single sum as a long one after all.
    return _folded(terms, axes, 0.0, lambda a, b: a - (-b), jnp.sum, operator.add)


def maximum(peak: Array, axes: tuple[int, ...]) -> Array:
    def larger(a: Array, b: Array) -> Array:
        return jnp.where(a > b, a, b)  # a NaN may be dropped: the terms carry it

    return _folded([peak], axes, -np.inf, larger, jnp.max, jnp.maximum)[0]


def _folded(
    values: Sequence[Array],
    axes: tuple[int, ...],
    identity: float,
    reducer: Callable[[Array, Array], Array],
    reduce: Callable[..., Array],
    combine: Callable[[Array, Array], Array],
) -> list[Array]:
    shape = values[0].shape
    axis = max(axes, key=shape.__getitem__) % len(shape)
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]

    def fold(start: int, folds: int, lanes: int) -> list[Array]:
        parts = [jax.lax.slice_in_dim(v, start, start + folds * lanes, axis=axis) for v in values]
        folded = jax.lax.reduce(
            [part.reshape(*before, folds, lanes, *after) for part in parts],
            [np.array(identity, value.dtype) for value in values],
            lambda left, right: list(map(reducer, left, right)),
            [axis],
        )
        return [reduce(each, axes, keepdims=True) for each in folded]

    pieces = [
        fold(*piece) for piece in _pieces(0, size, _FOLDS if len(values) < 4 else _FOLDS // 2)
    ]
    return [functools.reduce(combine, results) for results in zip(*pieces, strict=True)]


def _pieces(start: int, end: int, most: int) -> Iterator[tuple[int, int, int]]:
    """The start, folds and lanes of pieces that cover a row; if it is short, in whole vectors."""
    while size := end - start:
        if size >= _LONG_ROW:
            folds, lanes = most, size // most
        elif (vectors := size // _VECTOR) >= 3:
            folds = max(range(2, most + 1), key=lambda k: (vectors // k * k, k))
            lanes = vectors // folds * _VECTOR
        else:
            folds, lanes = min(size, most // 2 + 1), 1  # vectorised across rows instead
        yield start, folds, lanes
        start += folds * lanes


def vectorised(value: Array) -> Array:
    """`value`, computed in a shape that LLVM vectorises, which short rows are not."""
    if value.size < _WORTH_A_PASS or value.shape[-1] >= 2 * _VECTOR:
        return value
    if value.shape[-1] < _VECTOR:
        return jax.lax.optimization_barrier(value.reshape(-1)).reshape(value.shape)
    return jnp.moveaxis(jax.lax.optimization_barrier(jnp.moveaxis(value, -1, 0)), 0, -1)


def opaque(value: Array) -> Array:
    """`value`, behind a select that stops XLA's reduction library from splitting its consumers."""
    return jnp.where(value != value, jnp.nan, value)
