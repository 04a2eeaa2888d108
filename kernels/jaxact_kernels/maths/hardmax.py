"""A row's first maximum, as a one-hot or as a column."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxact_kernels.maths.logits import logits, masked
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.program import RowProgram, Shift

# A class at the maximum claims its distance from this, so the first has the largest claim. A NaN
# claims more than any, and a row with no class left has the claim 0.
_NAN_CLAIM = np.int32(2**31 - 1)


def _claim(tile: Tile) -> Array:
    return (_NAN_CLAIM - 1) - tile["column"]


@dataclasses.dataclass(frozen=True)
class Hardmax(RowProgram):
    """On request also the row's "max": `-inf` with no class left, and NaN beside a NaN."""

    with_max: bool = False

    has_peak = True
    maxima = frozenset({"claim"})

    def row_outputs(self) -> tuple[str, ...]:
        return ("max",) * self.with_max

    def class_outputs(self) -> dict[str, str]:
        return {"one_hot": "x"}

    def peak(self, tile: Tile) -> Array:
        return logits(tile)

    def terms(self, tile: Tile) -> Tile:
        x = logits(tile)
        return {
            "claim": jnp.where(x != x, _NAN_CLAIM, jnp.where(x >= tile["max"], _claim(tile), 0))
        }

    def rebase(self, sums: Tile, shift: Shift) -> Tile:
        return {
            "claim": jnp.where(shift.overtaken & (sums["claim"] != _NAN_CLAIM), 0, sums["claim"])
        }

    def finish(self, row: Tile, state: Tile) -> Tile:
        claim = state["claim"]
        peak = jnp.where(claim == 0, -jnp.inf, state["max"])
        return {"claim": claim, "max": jnp.where(claim == _NAN_CLAIM, jnp.nan, peak)}

    def emit(self, tile: Tile) -> Tile:
        others = jnp.where(tile["claim"] == _NAN_CLAIM, jnp.nan, jnp.zeros_like(tile["max"]))
        return {"one_hot": masked(jnp.where(_claim(tile) == tile["claim"], 1.0, others), tile, 0.0)}


@dataclasses.dataclass(frozen=True)
class FirstMaximum(Hardmax):
    """The row's "max" and the first column that holds it, or 0 if there is none or a NaN."""

    integer_outputs = frozenset({"first_column"})

    def row_outputs(self) -> tuple[str, ...]:
        return ("max", "first_column")

    def class_outputs(self) -> dict[str, str]:
        return {}

    def finish(self, row: Tile, state: Tile) -> Tile:
        claim = state["claim"]
        column = jnp.where((claim == 0) | (claim == _NAN_CLAIM), 0, (_NAN_CLAIM - 1) - claim)
        return {"max": super().finish(row, state)["max"], "first_column": column}

    def emit(self, tile: Tile) -> Tile:
        return {}
