"""What a row operation tells a back end."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths import series
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.precision import lowest


def _exp(x: Array) -> Array:  # `jnp.exp` itself cannot be pickled for the interpreter
    return jnp.exp(x)


def _log(x: Array) -> Array:
    return jnp.log(x)


class Shift(NamedTuple):
    """Where a row's old maximum lies, seen from its new one."""

    overtaken: Array  # if False, the other two are 0
    distance: Array  # between the capped logits: finite, and never positive
    gap: Array  # the distance over the temperature


@dataclasses.dataclass(frozen=True)
class RowProgram:
    """A row operation in up to four elementwise steps: `peak`, `terms`, `finish` and `emit`.

    A back end moves the data and does the reductions. Its state for a row is the sums of the
    `terms` so far, and under "max" the largest `peak` so far, to which those sums are relative.
    """

    has_peak: ClassVar[bool] = False
    reduces: ClassVar[bool] = True
    # Whether it returns to each class after a reduction: its own, or the normaliser's before it.
    # Such a program is only ever given whole rows.
    revisits_rows: ClassVar[bool] = False
    # Whether each class takes a long series, and so many registers.
    has_series: ClassVar[bool] = False
    # Terms, never negative, of which the largest is kept in place of the sum.
    maxima: ClassVar[frozenset[str]] = frozenset()
    integer_outputs: ClassVar[frozenset[str]] = frozenset()  # the others are floats
    # Whether the classes at the maximum must stay apart from the rest when there are several.
    counts_ties: ClassVar[bool] = True

    # Called on gaps only, which are never positive, so a back end may bring a cheaper one.
    exp: Callable[[Array], Array] = dataclasses.field(default=_exp, kw_only=True, repr=False)
    # `exp(gap) - 1`, given the gap and its exponential.
    expm1: Callable[[Array, Array], Array] = dataclasses.field(
        default=series.expm1, kw_only=True, repr=False
    )
    # A back end whose chip has a rough logarithm brings a better one.
    log: Callable[[Array], Array] = dataclasses.field(default=_log, kw_only=True, repr=False)
    # That of the class outputs, if not their operands'.
    dtype: jnp.dtype | None = dataclasses.field(default=None, kw_only=True, repr=False)

    def row_outputs(self) -> tuple[str, ...]:
        """Those results of `finish` that the caller receives."""
        return ()

    def class_outputs(self) -> dict[str, str]:
        """The results of `emit`, each with the operand whose dtype it is rounded to."""
        return {}

    def class_dtypes(self, operands: Mapping[str, Any]) -> dict[str, jnp.dtype]:
        return {
            name: operands[like].dtype if self.dtype is None else self.dtype
            for name, like in self.class_outputs().items()
        }

    def peak(self, tile: Tile) -> Array:
        """The values whose maximum the terms are relative to."""
        raise NotImplementedError

    def terms(self, tile: Tile) -> Tile:
        """The values to sum along the row. With a peak, `tile["max"]` holds its maximum.

        That maximum may have skipped a NaN, so a NaN logit must show in a term.
        """
        raise NotImplementedError

    def rebase(self, sums: Tile, shift: Shift) -> Tile:
        """The sums relative to a new maximum."""
        raise NotImplementedError

    def alone(self, tile: Tile) -> Tile:
        """The sums of each class as a row of its own, where `maths.pairwise` starts.

        A program may save the exponential here by counting a `-inf` logit as a class, which any
        merge with a real one undoes. It then mends the remaining rows in `settled`.
        """
        peak = self.peak(tile)
        return self.terms(tile | {"max": jnp.maximum(peak, lowest(peak))})

    def settled(self, sums: Tile, peak: Array) -> Tile:
        """A whole row's sums after the merges of `maths.pairwise`, whose `peak` may be infinite."""
        return sums

    def finish(self, row: Tile, state: Tile) -> Tile:
        """Values per row, from the per-row operands and the final state."""
        return state

    def emit(self, tile: Tile) -> Tile:
        """Values per class. The tile includes the results of `finish`."""
        return {}
