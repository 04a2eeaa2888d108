"""From raw logits to gaps below the row's maximum: mask, soft cap and temperature.

The maximum is kept in units before the temperature, so that `x - max` is exact for close values.
A row's normaliser is kept as `rest`: the sum of `exp(gap)` less the maximum's own 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.precision import at_least

# Its exponential is 0 even in float64, and a product with it cannot overflow.
VANISHING_GAP = -1000.0
# Below this `rest`, one class is the winner, and every other has a gap under log(0.5) = -0.69.
_CONFIDENT_REST = 0.5
# Halfway, so that a logit which rounds differently in two passes is still recognised.
_WINNER_GAP = -0.35


def capped(x: Array, tile: Tile) -> Array:
    """`cap * tanh(x / cap)`. Infinities stay: `-inf` is no class and `+inf` is an overflow."""
    if "soft_cap" not in tile:
        return x
    ratio = cap_ratio(x, tile)
    # Under a huge cap the ratio underflows, and tanh would not have bent it anyway.
    is_bent = jnp.abs(ratio) > float(jnp.finfo(x.dtype).eps)
    return jnp.where(is_bent, tile["soft_cap"] * jnp.tanh(ratio), x)


def cap_ratio(x: Array, tile: Tile) -> Array:
    """`x / cap`, or 0 where `x` is not finite."""
    return jnp.where(jnp.abs(x) < jnp.inf, x, 0.0) * (1.0 / tile["soft_cap"])


def tanh_slope(x: Array) -> Array:
    """`1 - tanh(x)**2`, without its cancellation in the tails."""
    e = jnp.exp(-2.0 * jnp.abs(x))
    return 4.0 * e / ((1.0 + e) * (1.0 + e))


def through_cap(gradient: Array, tile: Tile) -> Array:
    """The gradient in the logits, from that in the capped ones."""
    if "soft_cap" not in tile:
        return gradient
    return gradient * tanh_slope(cap_ratio(logits(tile), tile))


def is_greedy(inverse_temperature: Array) -> Array:
    """Whether the temperature is 0. Its inverse is then the largest float: `0 * inf` is NaN."""
    return inverse_temperature == float(jnp.finfo(inverse_temperature.dtype).max)


def scaled(value: Array, tile: Tile) -> Array:
    """`value` over the temperature."""
    return value * tile["inverse_temperature"] if "inverse_temperature" in tile else value


def masked(value: Array, tile: Tile, otherwise: float) -> Array:
    """`value`, or `otherwise` in masked classes and in rows that are not kept."""
    for name in ("where", "kept"):
        if name in tile:
            value = jnp.where(tile[name], value, otherwise)
    return value


def logits(tile: Tile) -> Array:
    """The logits before any cap, `-inf` where masked."""
    return masked(tile["x"], tile, -jnp.inf)


def is_empty(rest: Array) -> Array:
    """Whether the row has no class left."""
    return rest == -1.0


def is_confident(rest: Array) -> Array:
    """Whether one class, the winner, holds over two thirds of the probability."""
    return rest < _CONFIDENT_REST


def is_winner(gap: Array, rest: Array) -> Array:
    return (gap >= _WINNER_GAP) & is_confident(rest)


def nonempty(rest: Array) -> Array:
    """`rest`, made safe for `log1p` and for division by `1 + rest`."""
    return jnp.where(is_empty(rest), 0.0, rest)


class Classes(NamedTuple):
    """Where each class stands in its row."""

    live: Array  # neither masked nor -inf
    winner: Array
    distance: Array  # capped logit - max; a constant 0 for the winner and where not live
    gap: Array  # distance / temperature
    exp: Array  # exp(gap), and 0 where not live


def locate(tile: Tile, exp: Callable[[Array], Array] = jnp.exp) -> Classes:
    """The classes of `tile["x"]` against "max" and "rest", safe to differentiate to any order.

    The derivative of "max" is the winner's own. Its gap is then constant, and saying so keeps
    two large terms that would cancel out of every derivative.
    """
    x, peak = logits(tile), tile["max"]
    live = x != -jnp.inf
    # The select also stops a caller's multiply from fusing with this subtraction.
    distance = jnp.where(live, capped(x, tile), peak) - peak
    if "soft_cap" in tile:
        # This tanh may round differently from the one behind "max", and a low temperature would
        # magnify that. The correction leaves the derivatives alone.
        is_off = (x == tile["uncapped_max"]) | (distance > 0.0)
        distance = distance - _as_constant(jnp.where(is_off, distance, 0.0))
    gap = scaled(distance, tile)
    winner = live & is_winner(gap, tile["rest"])
    distance, gap = jnp.where(winner, 0.0, distance), jnp.where(winner, 0.0, gap)
    # The floor keeps an overflowed gap's tangent from meeting the exponential's 0.
    e = exp(at_least(gap, VANISHING_GAP) if "inverse_temperature" in tile else gap)
    return Classes(live, winner, distance, gap, jnp.where(live, e, 0.0))


def _as_constant(value: Array) -> Array:
    """`stop_gradient` by way of the bits, since Mosaic GPU does not lower that (to JAX 0.12.2)."""
    bits = jax.lax.bitcast_convert_type(value, f"int{8 * value.dtype.itemsize}")
    return jax.lax.bitcast_convert_type(bits, value.dtype)


def probabilities(tile: Tile, classes: Classes | None = None) -> Array:
    """The softmax, given "max" and "rest", safe to differentiate to any order."""
    classes = classes or locate(tile)
    counted = classes.live | jnp.isnan(tile["rest"])
    y = classes.exp * (1.0 / (1.0 + nonempty(tile["rest"])))
    return masked(jnp.where(counted, y, 0.0), tile, 0.0)
