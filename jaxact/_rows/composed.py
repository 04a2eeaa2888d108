"""Formulas of normalised logits under ordinary autodiff.

They serve where a backward pass cannot: across devices, and for the temperature's gradient.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxact._dispatch.call import Call
from jaxact._dispatch.primitive import vary_alike
from jaxact._rows.arithmetic import constant_where
from jaxact._rows.opaque_call import recomputed
from jaxact._rows.records import Logits, RowStatistics, as_tile
from jaxact._rows.statistics import local_statistics, log_total, statistics
from jaxact_kernels.maths.logits import is_empty, locate, logits, probabilities, scaled
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.precision import widen, widen_as_rounded
from jaxact_kernels.maths.softmax import log_probabilities


def normalised(call: Call, logits: Logits, known: RowStatistics | None = None) -> Tile:
    """The logits as a tile, with a differentiable "max", "rest" and "log_total"."""
    values = statistics(call, logits, known=known)
    return as_tile(logits, max=values.max, rest=values.rest, log_total=log_total(values))


def from_normalised(formula: Callable[..., Array], call: Call, *all_logits: Logits) -> Array:
    """`formula` of each set of logits, `normalised`. Its backward pass saves only those.

    Before it broadcasts a value per row, `formula` must mark it with `vary_alike`. JAX would do so
    afterwards, and sum a full-size gradient over the shards.
    """
    known = [local_statistics(call, jax.lax.stop_gradient(each)) for each in all_logits]

    @recomputed
    def apply(all_logits: tuple[Logits, ...]) -> Array:
        # Widened here, so that the gradients through both paths add up before they are rounded.
        pairs = zip(jax.tree.map(widen_as_rounded, all_logits), known, strict=True)
        return formula(*(normalised(call, *pair) for pair in pairs))

    return apply(all_logits)


def option_gradients(
    function: Callable[[Any, Any], Array], call: Call, cotangent: Array, options: Any, others: Any
) -> Any:
    """The gradients of `function(options, others)` in the options, by ordinary autodiff."""
    if cotangent.ndim > -min(call.axes, default=0) and cotangent.shape[0] == 1:
        # On a CPU, XLA sums a lone row 30 times as accurately without this axis (JAX 0.10.2).
        row = jax.tree.map(lambda each: each[0], (cotangent, options, others))
        return jax.tree.map(lambda each: each[None], option_gradients(function, call, *row))
    return jax.vjp(lambda options: function(options, others), options)[1](widen(cotangent))[0]


def temperature_gradient(
    formula: Callable[[Tile], Array], call: Call, cotangent: Array, logits: Logits
) -> Array:
    """The gradient of `from_normalised` in the inverse temperature."""

    def at(inverse_temperature: Array, logits: Logits) -> Array:
        moved = logits._replace(inverse_temperature=inverse_temperature)
        return from_normalised(formula, call, moved)

    return option_gradients(at, call, cotangent, logits.inverse_temperature, logits)


def softmax_of(tile: Tile) -> Array:
    """The probabilities of a `normalised` tile, safe to differentiate to any order."""
    return probabilities(vary_alike(tile))


def log_softmax_of(tile: Tile) -> Array:
    """The log-probabilities of a `normalised` tile, safe to differentiate to any order."""
    tile = vary_alike(tile)
    classes = locate(tile)
    # At -inf the derivative in the logits is still defined, but not that in the temperature.
    impossible = scaled(logits(tile) - tile["max"], jax.lax.stop_gradient(tile))
    log_y = log_probabilities(tile, jnp.where(classes.live, classes.gap, impossible))
    return constant_where(is_empty(tile["rest"]), log_y)
