"""KL(q || p) as `sum(p - q - q * log(p / q))`, whose terms are all positive, and its gradients.

`p` comes from "x" and `q` from "target_x", each with its own normaliser.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths.logits import Classes, is_empty, locate, masked, nonempty, scaled
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.precision import at_least, lowest
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.maths.series import exp_remainder


class _Comparison(NamedTuple):
    term: Array
    p_slope: Array  # of the term in log(p)
    q_slope: Array  # of the term in log(q)
    q: Array
    is_target_winner: Array


class Sides(NamedTuple):
    """Each class in both distributions."""

    model: Classes
    target: Classes
    p: Array
    q: Array
    log_ratio: Array  # log(p / q), where both are live


def sides_of(tile: Tile, exp: Callable[[Array], Array]) -> Sides:
    as_target = {"x": tile["target_x"], "max": tile["target_max"], "rest": tile["target_rest"]}
    model, target = locate(tile, exp), locate(tile | as_target, exp)
    p_gap, q_gap = (at_least(classes.gap, lowest(classes.gap)) for classes in (model, target))
    p = model.exp * (1.0 / (1.0 + nonempty(tile["rest"])))
    q = target.exp * (1.0 / (1.0 + nonempty(tile["target_rest"])))
    log_ratio = (p_gap - q_gap) - (tile["log_total"] - tile["target_log_total"])
    return Sides(model, target, p, q, log_ratio)


def _compare(tile: Tile, exp: Callable[[Array], Array]) -> _Comparison:
    model, target, p, q, log_ratio = sides_of(tile, exp)
    # A class without weight is left out, so that its huge log-ratio reaches no derivative.
    both = model.live & (q != 0.0)
    close = both & (jnp.abs(log_ratio) < 0.5)
    small = jnp.where(close, log_ratio, 0.0)
    remainder = exp_remainder(small)
    q_slope = -q * jnp.where(both, log_ratio, 0.0)
    term = jnp.where(close, q * remainder, p - q + q_slope)
    term = term + jnp.where(target.live & ~model.live, jnp.inf, 0.0)
    p_slope = jnp.where(close, q * (small + remainder), p - q)
    return _Comparison(term, p_slope, q_slope, q, target.winner)


def chained(slope: Array, tile: Tile) -> Tile:
    """The gradient in the logits, from the divergence's slope in the gaps."""
    either_is_empty = is_empty(tile["rest"]) | is_empty(tile["target_rest"])
    cotangent = jnp.where(either_is_empty, 0.0, tile["divergence_cotangent"])
    return {"dx": masked(scaled(cotangent * slope, tile), tile, 0.0)}


@dataclasses.dataclass(frozen=True)
class Divergence(RowProgram):
    revisits_rows = True

    def row_outputs(self) -> tuple[str, ...]:
        return ("divergence",)

    def terms(self, tile: Tile) -> Tile:
        return {"divergence": _compare(tile, self.exp).term}

    def finish(self, row: Tile, state: Tile) -> Tile:
        return {"divergence": jnp.where(is_empty(row["target_rest"]), 0.0, state["divergence"])}


@dataclasses.dataclass(frozen=True)
class DivergenceGradient(RowProgram):
    """The gradient in "x"."""

    reduces = False
    revisits_rows = True

    def class_outputs(self) -> dict[str, str]:
        return {"dx": "x"}

    def emit(self, tile: Tile) -> Tile:
        return chained(_compare(tile, self.exp).p_slope, tile)


@dataclasses.dataclass(frozen=True)
class DivergenceTargetGradient(RowProgram):
    """The gradient in "target_x". The winner's own formula cancels, so it balances the others."""

    revisits_rows = True

    def class_outputs(self) -> dict[str, str]:
        return {"dx": "target_x"}

    def _others_slope(self, tile: Tile) -> tuple[Array, Array]:
        compared = _compare(tile, self.exp)
        slope = compared.q_slope - compared.q * tile["divergence"]
        return jnp.where(compared.is_target_winner, 0.0, slope), compared.is_target_winner

    def terms(self, tile: Tile) -> Tile:
        return {"others": self._others_slope(tile)[0]}

    def emit(self, tile: Tile) -> Tile:
        slope, is_winner = self._others_slope(tile)
        return chained(jnp.where(is_winner, -tile["others"], slope), tile)
