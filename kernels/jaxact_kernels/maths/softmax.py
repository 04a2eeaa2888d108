"""Softmax and log-softmax, forward and backward."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths.logits import is_empty, locate, logits, masked, nonempty, scaled
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.program import RowProgram, Shift
from jaxact_kernels.maths.series import log1p
from jaxact_kernels.maths.statistics import Statistics

# Far enough above one half that two rounded probabilities cannot both exceed it.
_WINNER_PROBABILITY = 0.75
# Lost in any real total, which is at least 1, but spares an empty row a division by zero.
_NEGLIGIBLE = 1e-30


def _gap(tile: Tile) -> Array:
    # The minimum stops a caller's multiply from fusing with this subtraction.
    return scaled(jnp.minimum(logits(tile), tile["max"]) - tile["max"], tile)


@dataclasses.dataclass(frozen=True)
class Softmax(RowProgram):
    """`y = exp(gap) / sum(exp(gap))`."""

    divides: bool = False  # or else multiplies by the reciprocal, which is cheaper in a kernel

    has_peak = True
    revisits_rows = True
    counts_ties = False

    def class_outputs(self) -> dict[str, str]:
        return {"y": "x"}

    def peak(self, tile: Tile) -> Array:
        return logits(tile)

    def terms(self, tile: Tile) -> Tile:
        return {"total": self.exp(_gap(tile)) + _NEGLIGIBLE}

    def rebase(self, sums: Tile, shift: Shift) -> Tile:
        return {"total": sums["total"] * jnp.exp(shift.gap)}

    def alone(self, tile: Tile) -> Tile:
        return {"total": jnp.ones((), tile["x"].dtype)}

    def settled(self, sums: Tile, peak: Array) -> Tile:
        return {"total": jnp.where(peak == jnp.inf, jnp.nan, sums["total"])}

    def emit(self, tile: Tile) -> Tile:
        e, total = self.exp(_gap(tile)), tile["total"]
        return {"y": masked(e / total if self.divides else e * (1.0 / total), tile, 0.0)}


@dataclasses.dataclass(frozen=True)
class SoftmaxGradient(RowProgram):
    """`dx = y * (g - sum(y * g))` for the cotangent `g`.

    `g` is measured from the winner's, so that nothing cancels. A class with `y == 0` is left out,
    which covers masks without reading them.
    """

    revisits_rows = True

    def class_outputs(self) -> dict[str, str]:
        return {"dx": "y"}

    def terms(self, tile: Tile) -> Tile:
        y = tile["y"]
        g, winner = jnp.where(y == 0.0, 0.0, tile["y_cotangent"]), y > _WINNER_PROBABILITY
        others = jnp.where(winner, 0.0, y)
        return {"others": others, "others_g": others * g, "winner_g": jnp.where(winner, g, 0.0)}

    def finish(self, row: Tile, state: Tile) -> Tile:
        mean = state["others_g"] - state["winner_g"] * state["others"]
        # Rounded probabilities do not quite sum to 1, and would let an offset in `g` through.
        total = jnp.where(state["others"] > 0.5, state["others"], 1.0)
        return {"winner_g": state["winner_g"], "mean": mean / total}

    def emit(self, tile: Tile) -> Tile:
        y = tile["y"]
        is_other = (y != 0.0) & ~(y > _WINNER_PROBABILITY)
        centred = jnp.where(is_other, tile["y_cotangent"] - tile["winner_g"], 0.0) - tile["mean"]
        return {"dx": jnp.where(y == 0.0, 0.0, scaled(y * centred, tile))}


def log_probabilities(tile: Tile, gap: Array) -> Array:
    """`gap - log_total`, and `-inf` where masked."""
    return masked(gap - tile["log_total"], tile, -jnp.inf)


@dataclasses.dataclass(frozen=True)
class LogSoftmax(Statistics):
    """The log-probabilities, and the statistics for the backward pass."""

    revisits_rows = True

    def class_outputs(self) -> dict[str, str]:
        return {"log_y": "x"}

    def finish(self, row: Tile, state: Tile) -> Tile:
        values = super().finish(row, state)
        return values | {"log_total": log1p(nonempty(values["rest"]))}

    def emit(self, tile: Tile) -> Tile:
        return {"log_y": log_probabilities(tile, _gap(tile))}


@dataclasses.dataclass(frozen=True)
class LogSoftmaxGradient(RowProgram):
    """`dx = g - p * sum(g)`; for the winner, the same value as `p * (g * rest - sum(other g))`."""

    revisits_rows = True

    def class_outputs(self) -> dict[str, str]:
        return {"dx": "x"}

    def terms(self, tile: Tile) -> Tile:
        g, winner = masked(tile["y_cotangent"], tile, 0.0), locate(tile, self.exp).winner
        return {"winner_g": jnp.where(winner, g, 0.0), "others_g": jnp.where(winner, 0.0, g)}

    def finish(self, row: Tile, state: Tile) -> Tile:
        rest, winner_g, others_g = nonempty(row["rest"]), state["winner_g"], state["others_g"]
        return {
            "g_over_total": (winner_g + others_g) / (1.0 + rest),
            "winner_dx": (winner_g * rest - others_g) / (1.0 + rest),
        }

    def emit(self, tile: Tile) -> Tile:
        classes = locate(tile, self.exp)
        others_dx = masked(tile["y_cotangent"], tile, 0.0) - classes.exp * tile["g_over_total"]
        dx = scaled(jnp.where(classes.winner, tile["winner_dx"], others_dx), tile)
        return {"dx": masked(jnp.where(is_empty(tile["rest"]), 0.0, dx), tile, 0.0)}
