"""`sum(b * exp(x))` relative to a maximum, for weights `b` of any size and sign."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths.logits import logits, masked
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.program import RowProgram, Shift
from jaxact_kernels.maths.statistics import Statistics


class _Factored(NamedTuple):
    """`b = weight * exp(offset)`. The offset is 0, and so exact, unless `b` is extreme."""

    live: Array
    level: Array  # x + offset, or -inf where not live
    offset: Array
    weight: Array


def _factor(tile: Tile) -> _Factored:
    b = masked(tile["b"], tile, 0.0)
    step = float(round(math.log(jnp.finfo(b.dtype).max) * 2 / 3))
    large, small = jnp.abs(b) > math.exp(step / 2), jnp.abs(b) < math.exp(-step / 2)
    offset = jnp.where(large, step, jnp.where(small, -step, jnp.zeros_like(b)))
    weight = b * jnp.where(large, math.exp(-step), jnp.where(small, math.exp(step), 1.0))
    live = (b != 0.0) & (tile["x"] != -jnp.inf)
    return _Factored(live, jnp.where(live, tile["x"], -jnp.inf) + offset, offset, weight)


def _term(tile: Tile, factored: _Factored) -> Array:
    finite = factored.live & (tile["x"] != jnp.inf)
    gap = jnp.where(finite, tile["x"], 0.0) - jnp.where(finite, tile["max"], 0.0)
    # An infinite term stays one, so that two of opposite signs make the sum NaN.
    size = jnp.where(finite | ~factored.live, jnp.exp(gap + factored.offset), jnp.inf)
    return jnp.where(factored.live, factored.weight * size, 0.0)


@dataclasses.dataclass(frozen=True)
class WeightedSum(RowProgram):
    """The terms at the maximum ("top"), how many they are ("ties") and those "below" it.

    An optional "floor" is the least that the maximum may be.
    """

    has_peak = True

    def row_outputs(self) -> tuple[str, ...]:
        return ("max", "top", "below", "ties")

    def peak(self, tile: Tile) -> Array:
        level = _factor(tile).level
        return jnp.maximum(level, tile["floor"]) if "floor" in tile else level

    def terms(self, tile: Tile) -> Tile:
        factored = _factor(tile)
        term, top = _term(tile, factored), factored.level >= tile["max"]
        return {
            "top": jnp.where(top, term, 0.0),
            "below": jnp.where(top, 0.0, term),
            "ties": top.astype(term.dtype),
        }

    def rebase(self, sums: Tile, shift: Shift) -> Tile:
        ties = jnp.where(shift.overtaken, 0.0, sums["ties"])
        return Statistics().rebase(sums, shift) | {"ties": ties}


@dataclasses.dataclass(frozen=True)
class WeightedSumGradient(RowProgram):
    """The gradient of `WeightedSum` in "x".

    The maximum moves with a lone top class that holds most of the sum, and is otherwise constant.
    """

    reduces = False

    def class_outputs(self) -> dict[str, str]:
        return {"dx": "x"}

    def emit(self, tile: Tile) -> Tile:
        factored = _factor(tile)
        top = factored.level >= tile["max"]
        dominates = (tile["ties"] == 1.0) & (jnp.abs(tile["below"]) < 0.5 * jnp.abs(tile["top"]))
        winner_dx = tile["max_cotangent"] - tile["below_cotangent"] * tile["below"]
        dx = jnp.where(top & dominates, winner_dx, _cotangent(tile, top) * _term(tile, factored))
        return {"dx": jnp.where(factored.live, dx, 0.0)}


@dataclasses.dataclass(frozen=True)
class WeightGradient(RowProgram):
    """The gradient of `WeightedSum` in "b"."""

    reduces = False

    def class_outputs(self) -> dict[str, str]:
        return {"db": "max"}

    def emit(self, tile: Tile) -> Tile:
        factored = _factor(tile)
        # A zero weight has a gradient too, unless its class is masked or its logit is not finite.
        x = logits(tile)
        counted = factored.live | (jnp.abs(x) < jnp.inf)
        gap = jnp.where(counted, x, 0.0) - jnp.where(counted, tile["max"], 0.0)
        # exp(gap) may overflow where its product with the cotangent does not, so it goes in halves.
        half = jnp.exp(jnp.minimum(0.5 * gap, math.log(jnp.finfo(x.dtype).max) - 1.0))
        cotangent = _cotangent(tile, factored.level >= tile["max"])
        return {"db": jnp.where(counted, cotangent * half * half, 0.0)}


def _cotangent(tile: Tile, is_top: Array) -> Array:
    return jnp.where(is_top, tile["top_cotangent"], tile["below_cotangent"])
