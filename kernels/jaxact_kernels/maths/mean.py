"""The statistics for the logarithm of a mean of exponentials."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths.logits import logits, masked
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.program import Shift
from jaxact_kernels.maths.series import expm1
from jaxact_kernels.maths.statistics import Statistics

_ADDED = ("deficit", "class_count")


@dataclasses.dataclass(frozen=True)
class MeanStatistics(Statistics):
    """Also the "class_count", with the `-inf` logits, and the "deficit": `sum(exp(gap) - 1)`.

    Where all logits are close, "rest" has rounded their differences away. The deficit keeps them.
    """

    def row_outputs(self) -> tuple[str, ...]:
        return super().row_outputs() + _ADDED

    def terms(self, tile: Tile) -> Tile:
        terms, gap = super().terms(tile), logits(tile) - tile["max"]
        deficit = jnp.where(terms["top"] > 0.0, 0.0, expm1(gap, terms["below"]))
        return terms | _counted(deficit, tile)

    def alone(self, tile: Tile) -> Tile:
        return super().alone(tile) | _counted(jnp.zeros((), tile["x"].dtype), tile)

    def rebase(self, sums: Tile, shift: Shift) -> Tile:
        factor = jnp.exp(shift.gap)
        moved = sums["deficit"] * factor + sums["class_count"] * expm1(shift.gap, factor)
        deficit = jnp.where(shift.overtaken, moved, sums["deficit"])
        return super().rebase(sums, shift) | {"deficit": deficit}

    def resume(self, values: Tile) -> Tile:
        return super().resume(values) | {"deficit": values["deficit"]}


def _counted(deficit: Array, tile: Tile) -> Tile:
    count = jnp.ones((), deficit.dtype)
    return {"deficit": masked(deficit, tile, 0.0), "class_count": masked(count, tile, 0.0)}
