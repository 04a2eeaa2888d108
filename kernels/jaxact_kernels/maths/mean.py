"""The statistics for the logarithm of a mean of exponentials."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths.logits import logits, masked
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.program import Shift
from jaxact_kernels.maths.series import expm1, log1p_small
from jaxact_kernels.maths.statistics import Statistics


@dataclasses.dataclass(frozen=True)
class MeanStatistics(Statistics):
    """Also "log_mean", from the "class_count" and the "deficit", which is `sum(exp(gap) - 1)`.

    Where all logits are close, "rest" has rounded their differences away. The deficit keeps them.
    """

    is_part: bool = False  # of a row, and so also returns what a merge needs

    has_series = True

    def row_outputs(self) -> tuple[str, ...]:
        return (*super().row_outputs(), "log_mean") + ("deficit", "class_count") * self.is_part

    def terms(self, tile: Tile) -> Tile:
        gap = logits(tile) - tile["max"]
        return super().terms(tile) | _counted(self.expm1(gap, self.exp(gap)), tile)

    def alone(self, tile: Tile) -> Tile:
        return super().alone(tile) | _counted(jnp.zeros((), tile["x"].dtype), tile)

    def rebase(self, sums: Tile, shift: Shift) -> Tile:
        factor = jnp.exp(shift.gap)
        moved = sums["deficit"] * factor + sums["class_count"] * expm1(shift.gap, factor)
        deficit = jnp.where(shift.overtaken, moved, sums["deficit"])
        return super().rebase(sums, shift) | {"deficit": deficit}

    def finish(self, row: Tile, state: Tile) -> Tile:
        count, peak = jnp.maximum(state["class_count"], 1.0), state["max"]
        mean = (state["top"] + state["below"]) / count
        of_gaps = jnp.where(mean > 0.5, log1p_small(state["deficit"] / count), self.log(mean))
        # Beside +inf the deficit is NaN, and the mean is NaN only if a logit is.
        log_mean = peak + jnp.where(peak == jnp.inf, mean, of_gaps)
        return super().finish(row, state | {"log_mean": log_mean})

    def resume(self, values: Tile) -> Tile:
        return super().resume(values) | {"deficit": values["deficit"]}


def _counted(deficit: Array, tile: Tile) -> Tile:
    count = jnp.ones_like(deficit)
    return {"deficit": masked(deficit, tile, 0.0), "class_count": masked(count, tile, 0.0)}
