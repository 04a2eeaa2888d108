"""KL(q || p) as `sum(p - q - q * log(p / q))`, whose terms are all positive, and its gradients.

`p` comes from "x" and `q` from "target_x", each with its own "max", "rest" and "log_total".
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths.logits import locate, masked, nonempty
from jaxact_kernels.maths.program import RowProgram, Tile, lowest, scaled
from jaxact_kernels.maths.series import exp_remainder


class _Comparison(NamedTuple):
    term: Array
    p_slope: Array  # of the term in log(p)
    q_slope: Array  # of the term in log(q)
    q: Array


def _compare(tile: Tile, exp: Callable[[Array], Array]) -> _Comparison:
    model, target = locate(tile, "", exp), locate(tile, "target_", exp)
    p_gap, q_gap = (jnp.maximum(classes.gap, lowest(classes.gap)) for classes in (model, target))
    p = model.exp * (1.0 / (1.0 + nonempty(tile["rest"])))
    q = target.exp * (1.0 / (1.0 + nonempty(tile["target_rest"])))
    both = model.live & target.live
    log_ratio = (p_gap - q_gap) - (tile["log_total"] - tile["target_log_total"])
    close = both & (jnp.abs(log_ratio) < 0.5)
    small = jnp.where(close, log_ratio, 0.0)
    remainder = exp_remainder(small)
    q_slope = -q * jnp.where(both, log_ratio, 0.0)
    term = jnp.where(close, q * remainder, p - q + q_slope)
    term = term + jnp.where(target.live & ~model.live, jnp.inf, 0.0)
    p_slope = jnp.where(close, q * (small + remainder), p - q)
    return _Comparison(term, p_slope, q_slope, q)


@dataclasses.dataclass(frozen=True)
class Divergence(RowProgram):
    def row_outputs(self) -> tuple[str, ...]:
        return ("divergence",)

    def terms(self, tile: Tile) -> Tile:
        return {"divergence": _compare(tile, self.exp).term}


@dataclasses.dataclass(frozen=True)
class DivergenceGradient(RowProgram):
    """The gradient in "x" or in "target_x", given the row's "divergence"."""

    operand: str

    reduces = False

    def class_outputs(self) -> dict[str, str]:
        return {"gradient": self.operand}

    def emit(self, tile: Tile) -> Tile:
        compared = _compare(tile, self.exp)
        slope = compared.p_slope
        if self.operand == "target_x":
            slope = compared.q_slope - compared.q * tile["divergence"]
        return {"gradient": masked(scaled(tile["g_divergence"], tile) * slope, tile, 0.0)}
