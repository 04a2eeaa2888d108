"""Softmax and log-softmax, forward and backward."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths.logits import (
    capped,
    is_empty,
    is_greedy,
    locate,
    logits,
    masked,
    nonempty,
    scaled,
    through_cap,
)
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.program import RowProgram, Shift
from jaxact_kernels.maths.series import log1p
from jaxact_kernels.maths.statistics import Statistics

# Far enough above one half that two rounded probabilities cannot both exceed it.
_WINNER_PROBABILITY = 0.75
# Lost in any real total, which is at least 1, but spares an empty row a division by zero.
_NEGLIGIBLE = 1e-30


def _gap(tile: Tile) -> Array:
    x, peak = logits(tile), tile.get("uncapped_max", tile["max"])
    # The minimum stops a caller's multiply from fusing with this subtraction.
    distance = jnp.minimum(x, peak) - peak
    if "soft_cap" in tile:
        # Two tanhs of one logit may round differently, and a rounded tanh need not be monotonic.
        between_capped = jnp.minimum(capped(x, tile) - capped(peak, tile), 0.0)
        distance = jnp.where(x < peak, between_capped, distance)
    return scaled(distance, tile)


@dataclasses.dataclass(frozen=True)
class Softmax(RowProgram):
    """`y = exp(gap) / sum(exp(gap))`."""

    has_sink: bool = False
    divides: bool = False  # or else multiplies by the reciprocal, which is cheaper in a kernel

    has_peak = True
    revisits_rows = True
    counts_ties = False

    def row_outputs(self) -> tuple[str, ...]:
        return ("sink_y",) * self.has_sink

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

    def finish(self, row: Tile, state: Tile) -> Tile:
        if not self.has_sink:
            return state
        sink, peak, total = row["sink"], state["max"], state["total"]
        distance = jnp.where(sink == peak, 0.0, capped(sink, row) - capped(peak, row))
        # Where this overflows, the classes' probabilities are too small for a float.
        e = jnp.where(sink == jnp.inf, jnp.nan, jnp.exp(scaled(distance, row)))
        return {"max": peak, "total": total + e, "sink_y": 1.0 / (1.0 + total / e)}

    def emit(self, tile: Tile) -> Tile:
        e, total = self.exp(_gap(tile)), tile["total"]
        return {"y": masked(e / total if self.divides else e * (1.0 / total), tile, 0.0)}


@dataclasses.dataclass(frozen=True)
class SoftmaxGradient(RowProgram):
    """`dx = y * (g - sum(y * g))` for the cotangent `g`.

    `g` is measured from the winner's, so that nothing cancels. A class with `y == 0` is left out,
    which covers masks without reading them. A sink is one more class, which `finish` takes in.
    """

    has_sink: bool = False

    revisits_rows = True

    def row_outputs(self) -> tuple[str, ...]:
        return ("d_sink",) * self.has_sink

    def class_outputs(self) -> dict[str, str]:
        return {"dx": "y"}

    def terms(self, tile: Tile) -> Tile:
        y = tile["y"]
        g, winner = jnp.where(y == 0.0, 0.0, tile["y_cotangent"]), y > _WINNER_PROBABILITY
        others = jnp.where(winner, 0.0, y)
        return {"others": others, "others_g": others * g, "winner_g": jnp.where(winner, g, 0.0)}

    def finish(self, row: Tile, state: Tile) -> Tile:
        if not self.has_sink:
            return self._centre(state)
        sink = row | {"x": row["sink"], "y": row["sink_y"], "y_cotangent": row["sink_y_cotangent"]}
        values = self._centre({name: state[name] + term for name, term in self.terms(sink).items()})
        return values | {"d_sink": self.emit(sink | values)["dx"]}

    def _centre(self, state: Tile) -> Tile:
        mean = state["others_g"] - state["winner_g"] * state["others"]
        # Rounded probabilities do not quite sum to 1, and would let an offset in `g` through.
        total = jnp.where(state["others"] > 0.5, state["others"], 1.0)
        return {"winner_g": state["winner_g"], "mean": mean / total}

    def emit(self, tile: Tile) -> Tile:
        y = tile["y"]
        is_other = (y != 0.0) & ~(y > _WINNER_PROBABILITY)
        centred = jnp.where(is_other, tile["y_cotangent"] - tile["winner_g"], 0.0) - tile["mean"]
        dx = through_cap(scaled(y * centred, tile), tile)
        return {"dx": masked(jnp.where(y == 0.0, 0.0, dx), tile, 0.0)}


def log_probabilities(tile: Tile, gap: Array) -> Array:
    """`gap - log_total`, and `-inf` where masked or below a greedy row's maximum."""
    if "inverse_temperature" in tile:
        gap = jnp.where(is_greedy(tile["inverse_temperature"]) & (gap < 0.0), -jnp.inf, gap)
    return masked(gap - tile["log_total"], tile, -jnp.inf)


@dataclasses.dataclass(frozen=True)
class LogSoftmax(Statistics):
    """The log-probabilities, and the statistics for the backward pass."""

    revisits_rows = True

    def class_outputs(self) -> dict[str, str]:
        return {"log_y": "x"}

    def finish(self, row: Tile, state: Tile) -> Tile:
        values = super().finish(row, state)
        return values | {"log_total": log1p(nonempty(values["rest"]), self.log)}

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
        dx = jnp.where(is_empty(tile["rest"]), 0.0, through_cap(dx, tile))
        return {"dx": masked(dx, tile, 0.0)}
