"""Formulas of normalised logits under ordinary autodiff.

They serve where a backward pass cannot: across devices, and for the gradients in the options.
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
from jaxact._rows.soft_cap import with_cap_applied
from jaxact._rows.statistics import local_statistics, log_total, statistics
from jaxact_kernels.maths.logits import is_empty, is_greedy, locate, logits, probabilities, scaled
from jaxact_kernels.maths.operands import CLASS_OPERANDS, Tile
from jaxact_kernels.maths.precision import widen, widen_as_rounded
from jaxact_kernels.maths.softmax import log_probabilities
from jaxact_kernels.xla import segments


def normalised(call: Call, logits: Logits, known: RowStatistics | None = None) -> Tile:
    """The logits as a tile, with a differentiable "max", "rest" and "log_total"."""
    values = statistics(call, logits, known=known)
    return as_tile(logits, max=values.max, rest=values.rest, log_total=log_total(values))


def from_normalised(formula: Callable[..., Any], call: Call, *all_logits: Logits) -> Any:
    """`formula` of each set of logits, `normalised`. Its backward pass saves only those.

    Before it broadcasts a value per row, `formula` must mark it with `vary_alike`. JAX would do so
    afterwards, and sum a full-size gradient over the shards.
    """
    all_logits = tuple(map(with_cap_applied, all_logits))
    known = [local_statistics(call, jax.lax.stop_gradient(each)) for each in all_logits]

    def as_normalised(logits: Logits, known: RowStatistics) -> Tile:
        # Widened here, so that the gradients through both paths add up before they are rounded.
        x = constant_if_greedy(widen_as_rounded(logits.x), logits)
        tile = normalised(call, logits._replace(x=x), known)
        if call.segments:
            tile = vary_alike(tile)
            row = {name: value for name, value in tile.items() if name not in CLASS_OPERANDS}
            tile |= segments.spread(row, tile["segment"], call.axes[0])
        return tile

    return recomputed(lambda each: formula(*map(as_normalised, each, known)))(all_logits)


def kept_rows(logits: Logits) -> Array | None:
    """The rows that have a gradient, which those at temperature 0 have not."""
    return None if logits.inverse_temperature is None else ~is_greedy(logits.inverse_temperature)


def constant_if_greedy(value: Array, logits: Logits) -> Array:
    kept = kept_rows(logits)
    return value if kept is None else constant_where(~kept, value)


def option_gradients(
    function: Callable[[Any, Any], Any], call: Call, cotangents: Any, options: Any, others: Any
) -> Any:
    """The gradients of `function(options, others)` in the options, by ordinary autodiff."""
    shape = jax.tree.leaves(cotangents)[0].shape
    if len(shape) > -min(call.axes, default=0) and shape[0] == 1:
        # On a CPU, XLA sums a lone row 30 times as accurately without this axis (JAX 0.10.2).
        row = jax.tree.map(lambda each: each[0], (cotangents, options, others))
        return jax.tree.map(lambda each: each[None], option_gradients(function, call, *row))
    pullback = jax.vjp(lambda options: function(options, others), options)[1]
    return pullback(jax.tree.map(widen, cotangents))[0]


def logits_gradients(
    dx: Array,
    composed: Callable[..., Any],
    call: Call,
    cotangents: Any,
    wanted: Logits,
    logits: Logits,
    *others: Any,
) -> Logits:
    """`dx`, and the wanted gradients of `composed(call, logits, *others)` in the options."""
    names = [name for name in ("inverse_temperature", "soft_cap") if getattr(wanted, name)]
    if not names:
        return Logits(dx)

    def at(options: Tile, operands: Any) -> Any:
        return composed(call, operands[0]._replace(**options), *operands[1:])

    options = {name: getattr(logits, name) for name in names}
    return Logits(dx, **option_gradients(at, call, cotangents, options, (logits, *others)))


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
