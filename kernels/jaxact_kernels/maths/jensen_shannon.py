"""The generalised Jensen-Shannon divergence, as a sum of positive terms, and its gradient.

With `m = beta * q + (1 - beta) * p`, it is `beta * KL(q || m) + (1 - beta) * KL(p || m)`. `p` comes
from "x" and `q` from "target_x". Swapping them, and `beta` with `1 - beta`, leaves it as it is.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths.divergence import chained, sides_of
from jaxact_kernels.maths.logits import VANISHING_GAP, is_empty
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.maths.series import exp_remainder, expm1, log1p, log1p_small

Elementwise = Callable[[Array], Array]


class _Side(NamedTuple):
    """A class of one distribution, beside the mixture."""

    term: Array  # its weight times p * log(p / m) - p + m
    slope: Array  # its weight times p * log(p / m)
    # The slope, measured from its limit where the other side has nothing. Never positive.
    overlap: Array
    probability: Array
    is_winner: Array


def _compare(
    tile: Tile, program: RowProgram, log1p_small: Elementwise = log1p_small
) -> tuple[_Side, _Side]:
    """The model's side and the target's. All is relative to the likelier, so nothing overflows."""
    exp, log = program.exp, program.log
    model, target, p, q, log_ratio = sides_of(tile, exp)
    both = model.live & target.live
    model_leads = (both & (log_ratio >= 0.0)) | ~target.live
    distance = jnp.where(both, jnp.where(model_leads, log_ratio, -log_ratio), -VANISHING_GAP)
    distance = jnp.where(distance > -VANISHING_GAP, -VANISHING_GAP, distance)
    odds = exp(-distance)  # of the less likely side
    deficit = -expm1(-distance, odds)

    beta = tile["beta"]
    larger_weight = jnp.where(model_leads, 1.0 - beta, beta)
    smaller_weight = jnp.where(model_leads, beta, 1.0 - beta)
    mixture, dip = larger_weight + smaller_weight * odds, smaller_weight * deficit
    # Each is log(m / p) for one side.
    of_larger = jnp.where(dip < 0.5, log1p_small(-dip), log(mixture))
    rise = larger_weight * deficit
    is_slight = rise < odds
    slight = log1p_small(jnp.where(is_slight, rise, 0.0) / jnp.where(is_slight, odds, 1.0))
    of_smaller = jnp.where(is_slight, slight, of_larger + distance)
    scale = jnp.where(model_leads, p, q)

    def side(is_larger: Array, weight: Array, probability: Array, is_winner: Array) -> _Side:
        log_mixture = jnp.where(is_larger, of_larger, of_smaller)
        close = jnp.abs(log_mixture) < 0.5
        own = scale * jnp.where(is_larger, 1.0, odds)
        series = own * exp_remainder(jnp.where(close, log_mixture, 0.0))
        term = jnp.where(close, series, scale * mixture - own - own * log_mixture)
        own_part = weight * jnp.where(is_larger, 1.0, odds)
        other_part = jnp.where(is_larger, smaller_weight * odds, larger_weight)
        dominates = other_part < own_part
        ratio = jnp.where(dominates, other_part, 0.0) / jnp.where(dominates, own_part, 1.0)
        log_share = jnp.where(dominates, -log1p_small(ratio), log(weight) - log_mixture)
        mass = weight * own
        return _Side(weight * term, -mass * log_mixture, mass * log_share, probability, is_winner)

    return side(model_leads, 1.0 - beta, p, model.winner), side(
        ~model_leads, beta, q, target.winner
    )


@dataclasses.dataclass(frozen=True)
class JensenShannon(RowProgram):
    """Rows that hardly overlap are near the greatest divergence, and their slopes nearly equal.

    Autodiff would cancel those, so `for_autodiff` measures such a row from that greatest value.
    """

    for_autodiff: bool = False
    # Autodiff needs one with a derivative rule: the series' second derivative is rough.
    log1p_small: Elementwise = log1p_small

    has_series = True
    revisits_rows = True

    def row_outputs(self) -> tuple[str, ...]:
        return ("divergence",)

    def terms(self, tile: Tile) -> Tile:
        model, target = _compare(tile, self, self.log1p_small)
        terms = {"divergence": model.term + target.term}
        return terms | {"overlap": model.overlap + target.overlap} if self.for_autodiff else terms

    def finish(self, row: Tile, state: Tile) -> Tile:
        value, beta = state["divergence"], row["beta"]
        if self.for_autodiff:
            greatest = -beta * self.log(beta) - (1.0 - beta) * log1p(-beta, self.log)
            value = jnp.where(-state["overlap"] < value, greatest + state["overlap"], value)
        either_is_empty = is_empty(row["rest"]) | is_empty(row["target_rest"])
        return {"divergence": jnp.where(either_is_empty, 0.0, value)}


@dataclasses.dataclass(frozen=True)
class JensenShannonGradient(RowProgram):
    """`slope - p * sum(slope)` for one side. The winner's cancels, so it balances the others.

    The overlap gives the same gradient as the slope, and the one with the smaller sum cancels less.
    """

    of_target: bool = False

    has_series = True
    revisits_rows = True

    def class_outputs(self) -> dict[str, str]:
        return {"dx": "target_x" if self.of_target else "x"}

    def terms(self, tile: Tile) -> Tile:
        side = _compare(tile, self)[self.of_target]
        return {
            "slope": side.term,  # which has the same sum, and no cancellation
            "overlap": side.overlap,
            "others_slope": jnp.where(side.is_winner, 0.0, side.slope),
            "others_overlap": jnp.where(side.is_winner, 0.0, side.overlap),
            "others": jnp.where(side.is_winner, 0.0, side.probability),
        }

    def finish(self, row: Tile, state: Tile) -> Tile:
        is_apart = -state["overlap"] < state["slope"]
        total = jnp.where(is_apart, state["overlap"], state["slope"])
        of_others = jnp.where(is_apart, state["others_overlap"], state["others_slope"])
        return {
            "is_apart": is_apart.astype(total.dtype),
            "total_slope": total,
            "winner_dx": state["others"] * total - of_others,
        }

    def emit(self, tile: Tile) -> Tile:
        side, total = _compare(tile, self)[self.of_target], tile["total_slope"]
        own = jnp.where(tile["is_apart"] > 0.0, side.overlap, side.slope) - side.probability * total
        return chained(jnp.where(side.is_winner, tile["winner_dx"], own), tile)
