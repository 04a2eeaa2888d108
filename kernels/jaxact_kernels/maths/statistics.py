"""The few values per row from which logsumexp and every loss follow."""

import dataclasses
import enum

import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths.logits import (
    VANISHING_GAP,
    capped,
    is_confident,
    logits,
    masked,
    nonempty,
    scaled,
)
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.program import RowProgram, Shift

# Smoothing sums over a whole row before it divides by the count. Its weights are scaled by this,
# so that the sum stays finite where many logits are masked with the lowest float.
SMOOTHING_UNIT = 2.0**-31


class Weighting(enum.Enum):
    """What "gap_weights" stands for."""

    LABELS = enum.auto()  # a weight on a -inf logit costs an infinite loss
    SMOOTHING = enum.auto()  # -inf logits are skipped, and the weights are 1 by default

    def weights(self, tile: Tile, live: Array) -> Array:
        if self is Weighting.LABELS:
            return masked(tile["gap_weights"], tile, 0.0)
        weights = tile.get("gap_weights", jnp.ones((), tile["x"].dtype))
        return jnp.where(live, weights * SMOOTHING_UNIT, 0.0)


@dataclasses.dataclass(frozen=True)
class Statistics(RowProgram):
    """The row's "max" and "rest"; on request the mean gap, and a weighted sum of `x - max`.

    The classes at the maximum are summed apart from those below it: added to their 1, the small
    terms of a confident row would be rounded away. The state's maximum is taken before the soft
    cap, because only raw logits compare equal in every pass.
    """

    mean_gap: bool = False
    weighting: Weighting | None = None
    has_cap: bool = False

    has_peak = True
    counts_ties = False

    def row_outputs(self) -> tuple[str, ...]:
        return (
            ("max", "rest")
            + ("uncapped_max",) * self.has_cap
            + ("mean_gap",) * self.mean_gap
            + ("weighted_distance", "winner_weight", "other_weight") * (self.weighting is not None)
            + ("class_count",) * (self.weighting is Weighting.SMOOTHING)
        )

    def peak(self, tile: Tile) -> Array:
        return logits(tile)

    def terms(self, tile: Tile) -> Tile:
        x = logits(tile)
        top = x >= tile["max"]
        distance = capped(x, tile) - capped(tile["max"], tile)
        if self.has_cap:
            distance = jnp.minimum(distance, 0.0)  # a rounded tanh need not be monotonic
        gap = scaled(distance, tile)
        below = jnp.where(top, 0.0, self.exp(gap))
        terms = {"top": top.astype(x.dtype), "below": below}
        if self.mean_gap:
            terms["moment"] = below * jnp.maximum(gap, VANISHING_GAP)
        if self.weighting:
            weights = self.weighting.weights(tile, x != -jnp.inf)
            terms["top_weight"] = jnp.where(top, weights, 0.0)
            terms["below_weight"] = jnp.where(top, 0.0, weights)
            terms["weighted_distance"] = jnp.where(top | (weights == 0.0), 0.0, weights * distance)
        if self.weighting is Weighting.SMOOTHING:
            terms["class_count"] = (x != -jnp.inf).astype(x.dtype)
        return terms

    def rebase(self, sums: Tile, shift: Shift) -> Tile:
        # A pairwise state has exactly one class on top, and does not store that.
        factor, total = jnp.exp(shift.gap), sums.get("top", 1.0) + sums["below"]
        moved = {"top": jnp.zeros_like(total), "below": total * factor}
        if self.mean_gap:
            gap = jnp.maximum(shift.gap, VANISHING_GAP)
            moved["moment"] = sums["moment"] * factor + total * (factor * gap)
        if self.weighting:
            weight = sums["top_weight"] + sums["below_weight"]
            moved["top_weight"], moved["below_weight"] = jnp.zeros_like(weight), weight
            moved["weighted_distance"] = sums["weighted_distance"] + weight * shift.distance
        return {n: jnp.where(shift.overtaken, moved.get(n, old), old) for n, old in sums.items()}

    def alone(self, tile: Tile) -> Tile:
        x = logits(tile)
        zero = jnp.zeros((), x.dtype)
        sums = {"below": zero}
        if self.mean_gap:
            sums["moment"] = zero
        if self.weighting:
            weights = self.weighting.weights(tile, x != -jnp.inf)
            sums |= {"top_weight": weights, "below_weight": zero, "weighted_distance": zero}
        if self.weighting is Weighting.LABELS:
            sums["weighted_distance"] = jnp.where(
                (x == -jnp.inf) & (weights != 0.0), weights * x, 0.0
            )
        if self.weighting is Weighting.SMOOTHING:
            sums["class_count"] = (x != -jnp.inf).astype(x.dtype)
        return sums

    def settled(self, sums: Tile, peak: Array) -> Tile:
        zero = jnp.zeros_like(peak)
        sums = self.rebase(
            sums | {"top": zero + 1.0}, Shift(peak == -jnp.inf, zero, zero + VANISHING_GAP)
        )
        # Two classes at +inf are a NaN apart, and `finish` would take that for a NaN logit.
        return sums | {"below": jnp.where(peak == jnp.inf, 0.0, sums["below"])}

    def finish(self, row: Tile, state: Tile) -> Tile:
        rest = state["below"] + (state["top"] - 1.0)
        # +inf makes the row NaN, yet stays in "max" for logsumexp unless the row holds a NaN too.
        overflowed = state["max"] == jnp.inf
        peak = jnp.where(rest != rest, jnp.nan, capped(state["max"], row))
        rest = rest + jnp.where(overflowed, jnp.nan, 0.0)
        values = state | {"max": peak, "rest": rest, "uncapped_max": state["max"]}
        if self.mean_gap:
            values["mean_gap"] = state["moment"] / (1.0 + nonempty(rest))
        if self.weighting:
            confident, top_weight = is_confident(rest), state["top_weight"]
            values["winner_weight"] = jnp.where(confident, top_weight, 0.0)
            values["other_weight"] = state["below_weight"] + jnp.where(confident, 0.0, top_weight)
        return {name: values[name] for name in self.row_outputs()}

    def resume(self, values: Tile) -> Tile:
        """A state that `finish`, given no cap, turns into `values`. It is ready to be merged."""
        rest = values["rest"]
        overflowed = values["max"] == jnp.inf
        state = {"max": values["max"], "top": jnp.ones_like(rest)}
        state["below"] = jnp.where(overflowed, 0.0, rest)
        if self.mean_gap:
            state["moment"] = values["mean_gap"] * (1.0 + rest)
        if self.weighting:
            state["top_weight"] = values["winner_weight"]
            state["below_weight"] = values["other_weight"]
        return state | {n: values[n] for n in ("weighted_distance", "class_count") if n in values}
