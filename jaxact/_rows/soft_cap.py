"""The soft cap as a step of its own, for the formulas that do not apply it class by class."""

from typing import Any

from jax import Array

from jaxact._rows.derivatives import Backward, differentiable
from jaxact._rows.records import Logits
from jaxact_kernels.maths.logits import cap_ratio, capped, through_cap
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.precision import widen_as_rounded
from jaxact_kernels.maths.statistics_gradient import cap_sensitivity


def soft_capped(x: Array, soft_cap: Array | None) -> Array:
    """`x` after the cap, whose slope keeps its digits where tanh has rounded to 1."""
    return x if soft_cap is None else _rule(None, {"x": x, "soft_cap": soft_cap})


def with_cap_applied(logits: Logits) -> Logits:
    return logits._replace(x=soft_capped(logits.x, logits.soft_cap), soft_cap=None)


def _forward(_: None, tile: Tile) -> Array:
    return capped(widen_as_rounded(tile["x"]), tile)


def _backward(_: None, step: Backward[Tile, Array]) -> Any:
    tile = step.operands | {"x": widen_as_rounded(step.operands["x"])}
    of_cap = step.cotangents * cap_sensitivity(cap_ratio(tile["x"], tile))
    return {"x": through_cap(step.cotangents, tile), "soft_cap": of_cap}


_rule = differentiable(_forward, _backward)
