"""The gradient of a row's statistics, in the logits and in the options."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths.logits import (
    VANISHING_GAP,
    Classes,
    cap_ratio,
    locate,
    logits,
    masked,
    nonempty,
    scaled,
    tanh_slope,
    through_cap,
)
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.precision import at_least, lowest
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.maths.series import polynomial
from jaxact_kernels.maths.statistics import SMOOTHING_UNIT, Weighting


def gradient_factors(values: Tile, cotangents: Tile) -> Tile:
    """What `StatisticsGradient` is linear in, from the statistics and their cotangents.

    "weighted_distance" is differentiated as the distance from a constant maximum.
    """
    rest = nonempty(values["rest"])
    factors = {"exp_factor": cotangents["rest"]}
    if "mean_gap" in cotangents:
        factors["spread_factor"] = cotangents["mean_gap"] / (1.0 + rest)
        factors["exp_factor"] += factors["spread_factor"]
    # Raising the winner lowers every other gap, so it gets minus the sum of their gradients.
    others = factors["exp_factor"] * rest
    if "mean_gap" in cotangents:
        others += factors["spread_factor"] * values["mean_gap"]
    others = scaled(others, values)
    if "weighted_distance" in cotangents:
        factors["distance_cotangent"] = cotangents["weighted_distance"]
    if "label_logit" in cotangents:
        factors["label_cotangent"] = cotangents["label_logit"]
    return factors | {"winner_gradient": cotangents["max"] - others}


@dataclasses.dataclass(frozen=True)
class StatisticsGradient(RowProgram):
    """The gradient of all statistics in the logits: a pure map."""

    weighting: Weighting | None = None

    reduces = False

    def class_outputs(self) -> dict[str, str]:
        return {"dx": "x"}

    def emit(self, tile: Tile) -> Tile:
        dx = through_cap(self.capped_gradient(tile, locate(tile, self.exp)), tile)
        return {"dx": masked(dx, tile, 0.0)}

    def gap_gradient(self, tile: Tile, classes: Classes) -> Array:
        gradient = classes.exp * tile["exp_factor"]
        if "spread_factor" in tile:
            spread = at_least(classes.gap, VANISHING_GAP) - tile["mean_gap"]
            gradient += (classes.exp * spread) * tile["spread_factor"]
        return gradient

    def capped_gradient(self, tile: Tile, classes: Classes) -> Array:
        gradient = scaled(self.gap_gradient(tile, classes), tile)
        if self.weighting:
            pull = self.weighting.weights(tile, classes.live) * tile["distance_cotangent"]
            gradient = jnp.where(classes.live, gradient, 0.0) + pull
        gradient = jnp.where(classes.winner, tile["winner_gradient"], gradient)
        if "label" in tile:
            is_label = tile["column"] == tile["label"]
            gradient = jnp.where(is_label, gradient + tile["label_cotangent"], gradient)
        return gradient


def cap_sensitivity(ratio: Array) -> Array:
    """`tanh(u) - u * tanh'(u)`: the derivative of `c * tanh(x / c)` in `c`, at `u = x / c`."""
    ratio = jnp.clip(ratio, VANISHING_GAP, -VANISHING_GAP)
    small = jnp.abs(ratio) < 0.5
    double = 2.0 * jnp.where(small, ratio, 0.0)
    # (sinh(2u) - 2u) * tanh'(u) / 2 is the same value, and its series does not cancel.
    coefficients = [0.5 / math.factorial(power) for power in range(3, 21, 2)]
    series = double**3 * polynomial(double * double, coefficients)
    slope = tanh_slope(ratio)
    return jnp.where(small, series * slope, jnp.tanh(ratio) - ratio * slope)


@dataclasses.dataclass(frozen=True)
class OptionGradients(StatisticsGradient):
    """The gradient of all statistics in each option that is on. XLA drops those that go unused."""

    reduces = True

    def terms(self, tile: Tile) -> Tile:
        classes, terms = locate(tile, self.exp), {}
        if "inverse_temperature" in tile:
            distance = at_least(classes.distance, lowest(classes.distance))
            distance = jnp.where(classes.exp == 0.0, 0.0, distance)
            terms["d_inverse_temperature"] = self.gap_gradient(tile, classes) * distance
        if "soft_cap" in tile:
            sensitivity = cap_sensitivity(cap_ratio(logits(tile), tile))
            terms["d_soft_cap"] = self.capped_gradient(tile, classes) * sensitivity
        return {name: jnp.where(classes.live, term, 0.0) for name, term in terms.items()}

    def emit(self, tile: Tile) -> Tile:
        if "gap_weights" not in tile:
            return {}
        classes = locate(tile, self.exp)
        own = jnp.where(
            classes.winner, tile["winner_weight_cotangent"], tile["other_weight_cotangent"]
        )
        unit = SMOOTHING_UNIT if self.weighting is Weighting.SMOOTHING else 1.0
        distance = locate(tile | {"max": jax.lax.stop_gradient(tile["max"])}).distance
        gradient = own * unit + distance * (tile["distance_cotangent"] * unit)
        return {"d_gap_weights": jnp.where(classes.live, gradient, 0.0)}
