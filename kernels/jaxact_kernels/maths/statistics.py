"""The few values per row from which logsumexp and every loss follow, and their gradients."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths.logits import (
    Classes,
    is_confident,
    locate,
    logits,
    masked,
    nonempty,
    tanh_slope,
)
from jaxact_kernels.maths.program import RowProgram, Tile, lowest, scaled
from jaxact_kernels.maths.series import polynomial

# What "weights" stands for. Smoothing skips -inf logits; labels on them cost an infinite loss.
Weighting = Literal["labels", "smoothing"] | None


def _class_weights(tile: Tile, weighting: Weighting, live: Array) -> Array:
    if weighting == "labels":
        return masked(tile["weights"], tile, 0.0)
    return jnp.where(live, tile.get("weights", jnp.ones((), tile["x"].dtype)), 0.0)


@dataclasses.dataclass(frozen=True)
class Statistics(RowProgram):
    """The row's "max" and "rest"; on request the mean gap, and the weighted sum of the gaps.

    The classes at the maximum are summed apart from those below it: added to their 1, the small
    terms of a confident row would be rounded away.
    """

    mean_gap: bool = False
    weighting: Weighting = None

    has_peak = True

    def row_outputs(self) -> tuple[str, ...]:
        return (
            ("max", "rest")
            + ("mean_gap",) * self.mean_gap
            + ("weighted_gap", "winner_weight", "other_weight") * (self.weighting is not None)
            + ("count",) * (self.weighting == "smoothing")
        )

    def peak(self, tile: Tile) -> Array:
        return logits(tile)

    def terms(self, tile: Tile) -> Tile:
        x = logits(tile)
        top = x >= tile["max"]
        gap = scaled(x - tile["max"], tile)
        below = jnp.where(top, 0.0, self.exp(gap))
        terms = {"top": top.astype(x.dtype), "below": below}
        if self.mean_gap:
            terms["moment"] = below * jnp.maximum(gap, lowest(gap))
        if self.weighting:
            weights = _class_weights(tile, self.weighting, x != -jnp.inf)
            terms["top_weight"] = jnp.where(top, weights, 0.0)
            terms["below_weight"] = jnp.where(top, 0.0, weights)
            terms["weighted_gap"] = jnp.where(top | (weights == 0.0), 0.0, weights * gap)
        if self.weighting == "smoothing":
            terms["count"] = (x != -jnp.inf).astype(x.dtype)
        return terms

    def rebase(self, sums: Tile, gap: Array, overtaken: Array) -> Tile:
        factor, total = jnp.exp(gap), sums["top"] + sums["below"]
        moved = {"top": jnp.zeros_like(total), "below": total * factor}
        if self.mean_gap:
            moved["moment"] = sums["moment"] * factor + total * (factor * gap)
        if self.weighting:
            weight = sums["top_weight"] + sums["below_weight"]
            moved["top_weight"], moved["below_weight"] = jnp.zeros_like(weight), weight
            moved["weighted_gap"] = sums["weighted_gap"] + weight * gap
        return sums | {name: jnp.where(overtaken, moved[name], sums[name]) for name in moved}

    def finish(self, row: Tile, state: Tile) -> Tile:
        rest = state["below"] + (state["top"] - 1.0)
        # +inf makes the row NaN, yet stays in "max" for logsumexp unless the row holds a NaN too.
        overflowed = state["max"] == jnp.inf
        peak = jnp.where(rest != rest, jnp.nan, state["max"])
        rest = rest + jnp.where(overflowed, jnp.nan, 0.0)
        values = state | {"max": peak, "rest": rest}
        if self.mean_gap:
            values["mean_gap"] = state["moment"] / (1.0 + nonempty(rest))
        if self.weighting:
            confident, top_weight = is_confident(rest), state["top_weight"]
            values["winner_weight"] = jnp.where(confident, top_weight, 0.0)
            values["other_weight"] = state["below_weight"] + jnp.where(confident, 0.0, top_weight)
        return {name: values[name] for name in self.row_outputs()}

    def resume(self, values: Tile) -> Tile:
        """A state that `finish` turns into `values`, ready to be merged with others."""
        rest = values["rest"]
        overflowed = values["max"] == jnp.inf
        state = {"max": values["max"], "top": jnp.ones_like(rest)}
        state["below"] = jnp.where(overflowed, 0.0, rest)
        if self.mean_gap:
            state["moment"] = values["mean_gap"] * (1.0 + rest)
        if self.weighting:
            state["top_weight"] = values["winner_weight"]
            state["below_weight"] = values["other_weight"]
        return state | {name: values[name] for name in ("weighted_gap", "count") if name in values}


def gradient_coefficients(tile: Tile, cotangents: Tile) -> Tile:
    """The per-row factors of `StatisticsGradient`, from the statistics and their cotangents."""
    rest = nonempty(tile["rest"])
    factors = {"g_exp": cotangents["rest"]}
    if "mean_gap" in cotangents:
        factors["g_spread"] = cotangents["mean_gap"] / (1.0 + rest)
        factors["g_exp"] += factors["g_spread"]
    # Raising the winner lowers every other gap, so it gets minus the sum of their gradients.
    others = factors["g_exp"] * rest
    if "mean_gap" in cotangents:
        others += factors["g_spread"] * tile["mean_gap"]
    if "weighted_gap" in cotangents:
        factors["g_weighted"] = cotangents["weighted_gap"]
        others += factors["g_weighted"] * tile["other_weight"]
    if "label_logit" in cotangents:
        factors["g_label"] = cotangents["label_logit"]
    return factors | {"g_winner": cotangents["max"] - scaled(others, tile)}


@dataclasses.dataclass(frozen=True)
class StatisticsGradient(RowProgram):
    """The gradient of all statistics in the logits: a pure map, linear in the "g_" operands."""

    weighting: Weighting = None

    reduces = False

    def class_outputs(self) -> dict[str, str]:
        return {"dx": "x"}

    def emit(self, tile: Tile) -> Tile:
        classes = locate(tile, exp=self.exp)
        dx = self.capped_gradient(tile, classes)
        if "cap" in tile:
            dx = dx * tanh_slope(jnp.where(classes.live, tile["x"], 0.0) * (1.0 / tile["cap"]))
        return {"dx": masked(dx, tile, 0.0)}

    def gap_gradient(self, tile: Tile, classes: Classes) -> Array:
        slope = tile["g_exp"]
        if "g_spread" in tile:
            spread = jnp.maximum(classes.gap, lowest(classes.gap)) - tile["mean_gap"]
            gradient = classes.exp * slope + (classes.exp * spread) * tile["g_spread"]
        else:
            gradient = classes.exp * slope
        if self.weighting:
            weights = _class_weights(tile, self.weighting, classes.live)
            return jnp.where(classes.live, gradient, 0.0) + weights * tile["g_weighted"]
        return gradient

    def capped_gradient(self, tile: Tile, classes: Classes) -> Array:
        gradient = scaled(self.gap_gradient(tile, classes), tile)
        gradient = jnp.where(classes.winner, tile["g_winner"], gradient)
        if "label" in tile:
            gradient = jnp.where(
                tile["column"] == tile["label"], gradient + tile["g_label"], gradient
            )
        return gradient


def _cap_sensitivity(ratio: Array) -> Array:
    """`tanh(u) - u * tanh'(u)`: the derivative of `c * tanh(x / c)` in `c`, at `u = x / c`."""
    small = jnp.abs(ratio) < 0.5
    double = 2.0 * jnp.where(small, ratio, 0.0)
    # (sinh(2u) - 2u) * tanh'(u) / 2 is the same value, and its series does not cancel.
    coefficients, factorial = [], 1.0
    for power in range(3, 21, 2):
        factorial *= power * (power - 1)
        coefficients.append(0.5 / factorial)
    series = double**3 * polynomial(double * double, coefficients)
    slope = tanh_slope(ratio)
    return jnp.where(small, series * slope, jnp.tanh(ratio) - ratio * slope)


@dataclasses.dataclass(frozen=True)
class OptionGradients(StatisticsGradient):
    """The gradient of all statistics in those of "scale", "cap" and "weights" that are wanted."""

    wanted: frozenset[str] = frozenset()

    reduces = True

    def row_outputs(self) -> tuple[str, ...]:
        return tuple("d" + name for name in ("scale", "cap") if name in self.wanted)

    def class_outputs(self) -> dict[str, str]:
        return {"dweights": "max"} if "weights" in self.wanted else {}

    def terms(self, tile: Tile) -> Tile:
        classes, terms = locate(tile, exp=self.exp), {}
        if "scale" in self.wanted:
            gap = jnp.maximum(classes.gap, lowest(classes.gap))
            terms["dscale"] = self.gap_gradient(tile, classes) * gap / tile["scale"]
        if "cap" in self.wanted:
            ratio = jnp.where(classes.live, tile["x"], 0.0) / tile["cap"]
            terms["dcap"] = self.capped_gradient(tile, classes) * _cap_sensitivity(ratio)
        return {name: jnp.where(classes.live, term, 0.0) for name, term in terms.items()}

    def emit(self, tile: Tile) -> Tile:
        if "weights" not in self.wanted:
            return {}
        classes = locate(tile, exp=self.exp)
        own = jnp.where(classes.winner, tile["g_winner_weight"], tile["g_other_weight"])
        return {"dweights": jnp.where(classes.live, own + classes.gap * tile["g_weighted"], 0.0)}
