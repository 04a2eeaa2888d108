"""From raw logits to gaps below the row's maximum: soft cap, mask and temperature.

The maximum is kept in capped units, before the temperature, so that `x - max` is exact for close
values. A row's normaliser is kept as `rest`: the sum of `exp(gap)` less the maximum's own 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths.program import Tile, scaled

# Below this `rest`, one class is the winner, and every other has a gap under log(0.5) = -0.69.
_CONFIDENT_REST = 0.5
# Halfway, so that a logit which rounds differently in two passes is still recognised.
_WINNER_GAP = -0.35


def capped(x: Array, tile: Tile) -> Array:
    """`cap * tanh(x / cap)`. Infinities stay: `-inf` is no class and `+inf` is an overflow."""
    if "cap" not in tile:
        return x
    finite = jnp.abs(x) < jnp.inf
    ratio = jnp.where(finite, x, 0.0) * (1.0 / tile["cap"])
    return jnp.where(finite, tile["cap"] * jnp.tanh(ratio), x)


def tanh_slope(x: Array) -> Array:
    """`1 - tanh(x)**2`, without its cancellation in the tails."""
    e = jnp.exp(-2.0 * jnp.abs(x))
    return 4.0 * e / ((1.0 + e) * (1.0 + e))


def masked(value: Array, tile: Tile, otherwise: float) -> Array:
    """`value`, or `otherwise` in masked classes and in rows that are not kept."""
    for name in ("where", "keep"):
        if name in tile:
            value = jnp.where(tile[name], value, otherwise)
    return value


def logits(tile: Tile) -> Array:
    """The capped logits, `-inf` where masked."""
    return masked(capped(tile["x"], tile), tile, -jnp.inf)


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
    gap: Array  # (logit - max) / temperature; a constant 0 for the winner and where not live
    exp: Array  # exp(gap), and 0 where not live


def locate(tile: Tile, prefix: str = "", exp: Callable[[Array], Array] = jnp.exp) -> Classes:
    """The classes of `tile["x"]` against "max" and "rest", safe to differentiate to any order.

    The derivative of "max" is the winner's own. Its gap is then constant, and saying so keeps
    two large terms that would cancel out of every derivative.
    """
    x, peak = masked(tile[prefix + "x"], tile, -jnp.inf), tile[prefix + "max"]
    live = x != -jnp.inf
    # The select also stops a caller's multiply from fusing with this subtraction.
    gap = scaled(jnp.where(live, capped(x, tile), peak) - peak, tile)
    winner = live & is_winner(gap, tile[prefix + "rest"])
    gap = jnp.where(winner, 0.0, gap)
    return Classes(live, winner, gap, jnp.where(live, exp(gap), 0.0))


def probabilities(tile: Tile, classes: Classes | None = None) -> Array:
    """The softmax, given "max" and "rest", safe to differentiate to any order."""
    classes = classes or locate(tile)
    counted = classes.live | jnp.isnan(tile["rest"])
    y = classes.exp * (1.0 / (1.0 + nonempty(tile["rest"])))
    return masked(jnp.where(counted, y, 0.0), tile, 0.0)
