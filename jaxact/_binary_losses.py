"""Sigmoid cross-entropy and the focal loss, for labels that do not exclude each other."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments import (
    ELEMENTWISE,
    Options,
    as_floats,
    as_mask,
    broadcast_shape,
    same_precision,
    with_rank,
)
from jaxact._cpu_elementwise import decay, in_one_loop
from jaxact._derivatives import Backward, differentiable, times
from jaxact._options import TWO, as_option, given
from jaxact._sharding import on_shards
from jaxact._sigmoid import exact_softplus
from jaxact_kernels.maths.logits import masked
from jaxact_kernels.maths.program import Tile, widen, working_dtype
from jaxact_kernels.maths.series import exp_remainder, log1p_small


def sigmoid_binary_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    pos_weight: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """`-pos_weight * y * log(p) - (1 - y) * log(1 - p)`, for `p = sigmoid(logits)`, elementwise.

    The result is at least float32. An infinite logit costs 0 if its label agrees, else `+inf`.

    Args:
        logits: Log-odds.
        labels: The targets `y`, from 0 to 1.
        pos_weight: The weight of positives; for one per label, shaped like the last axis.
        where: False marks a missing label: loss and gradient are 0, whatever the inputs hold.

    >>> logits, labels = jnp.array([2.0, 2.0, 2.0]), jnp.array([1.0, 0.0, jnp.nan])
    >>> print(jaxact.sigmoid_binary_cross_entropy(logits, labels, where=~jnp.isnan(labels)))
    [0.127 2.127 0.   ]
    """
    return _apply(logits, labels, where, given(pos_weight=pos_weight), False)


def sigmoid_focal_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    alpha: ArrayLike | None = None,
    gamma: ArrayLike = TWO,
    where: ArrayLike | None = None,
) -> Array:
    """Sigmoid cross-entropy times `miss**gamma`, where `miss = y * (1 - p) + (1 - y) * p`.

    Args:
        alpha: From 0 to 1. If given, also multiplies by `alpha * y + (1 - alpha) * (1 - y)`.
        gamma: At least 0. The larger, the less easy examples count.
        logits, labels, where: As for `sigmoid_binary_cross_entropy`, as are the edge cases.

    >>> print(jaxact.sigmoid_focal_loss(jnp.array([2.0, -2.0]), jnp.array([1.0, 1.0])))
    [0.002 1.65 ]
    """
    return _apply(logits, labels, where, given(alpha=alpha, gamma=gamma), True)


class _Pair:
    """A logit and its label, seen from the side that the logit favours. Safe to differentiate."""

    def __init__(self, operands: Tile) -> None:
        self.options = operands
        self.x = masked(widen(operands["logits"]), operands, 0.0)
        self.y = masked(widen(operands["labels"]), operands, 0.0)
        self.positive = self.x >= 0.0
        self.margin = self.signed(self.x)  # `abs` has no slope at 0 for higher orders to use
        self.odds = decay(-self.margin)  # against the favoured side
        yes = self.y * operands["pos_weight"] if "pos_weight" in operands else self.y
        self.right = jnp.where(self.positive, yes, 1.0 - self.y)
        self.wrong = jnp.where(self.positive, 1.0 - self.y, yes)

    def signed(self, value: Array) -> Array:
        return jnp.where(self.positive, value, -value)

    def cross_entropy(self) -> Array:
        return (self.right + self.wrong) * log1p_small(self.odds) + times(self.wrong, self.margin)

    def cross_entropy_slope(self) -> Array:
        # At a small margin the odds round to 1, and an even label would cancel them.
        small = self.margin < 0.5
        margin = jnp.where(small, self.margin, 0.0)
        near = (self.wrong - self.right) + self.right * (margin - exp_remainder(-margin))
        excess = jnp.where(small, near, self.wrong - self.right * self.odds)
        return self.signed(excess / (1.0 + self.odds))

    def miss(self) -> Array:
        return (self.wrong + self.right * self.odds) / (1.0 + self.odds)

    def focus(self) -> Array:
        """`miss ** gamma`."""
        miss = self.miss()
        if "gamma" not in self.options:
            return miss * miss
        gamma, vanished = self.options["gamma"], miss < jnp.finfo(miss.dtype).tiny
        power = jnp.where(vanished, 1.0, miss) ** gamma
        return jnp.where(vanished & (gamma > 0.0), 0.0, power)

    def balance(self) -> Array | float:
        alpha = self.options.get("alpha")
        return 1.0 if alpha is None else alpha * self.y + (1.0 - alpha) * (1.0 - self.y)

    def over_miss(self, value: Array) -> Array:
        """`value / miss`, scaled so that its derivatives do not square a tiny number."""
        miss = self.miss()
        miss = jnp.where(miss < jnp.finfo(miss.dtype).tiny, 1.0, miss)
        unit = jax.lax.stop_gradient(1.0 / miss)
        return (value * unit) / (miss * unit)


def _cross_entropy_slopes(pair: _Pair) -> Tile:
    slopes = {"logits": pair.cross_entropy_slope(), "labels": -pair.x}
    if "pos_weight" in pair.options:
        miss_cost = exact_softplus(-pair.x)
        slopes["labels"] = times(pair.options["pos_weight"], miss_cost) - exact_softplus(pair.x)
        slopes["pos_weight"] = times(pair.y, miss_cost)
    return slopes


def _focal_slopes(pair: _Pair) -> Tile:
    loss, focus, balance = pair.cross_entropy(), pair.focus(), pair.balance()
    gamma, total = pair.options.get("gamma", 2.0), 1.0 + pair.odds
    miss_slope = (1.0 - 2.0 * pair.y) * pair.odds / (total * total)
    focus_slope = gamma * times(pair.over_miss(miss_slope), loss)
    label_slope = -pair.x - gamma * jnp.tanh(0.5 * pair.x) * pair.over_miss(loss)
    plain, miss = focus * loss, pair.miss()
    slopes = {
        "logits": (balance * focus) * (pair.cross_entropy_slope() + focus_slope),
        "labels": times(balance * focus, label_slope),
        "gamma": times(balance * jnp.log(jnp.where(miss > 0.0, miss, 1.0)), plain),
    }
    if "alpha" in pair.options:
        slopes["labels"] += times(2.0 * pair.options["alpha"] - 1.0, plain)
        slopes["alpha"] = times(2.0 * pair.y - 1.0, plain)
    return slopes


def _forward(focal: bool, operands: Tile) -> Tile:
    pair = _Pair(operands)
    loss = pair.cross_entropy()
    if focal:
        loss = times(pair.balance() * pair.focus(), loss)
    return {"loss": masked(in_one_loop(loss), operands, 0.0)}


def _backward(focal: bool, step: Backward) -> Tile:
    slopes = (_focal_slopes if focal else _cross_entropy_slopes)(_Pair(step.operands))
    g = step.cotangents["loss"]
    return {name: masked(in_one_loop(g * slopes[name]), step.operands, 0.0) for name in step.wanted}


_loss = differentiable(_forward, _backward)


@functools.partial(jax.jit, static_argnums=4)
def _apply(
    logits: ArrayLike, labels: ArrayLike, where: ArrayLike | None, options: Options, focal: bool
) -> Array:
    x, y = same_precision(as_floats("logits", logits), as_floats("labels", labels))
    operands = {"logits": x, "labels": y} | as_mask(where)
    operands |= {
        name: as_option(name, value, working_dtype(x.dtype)) for name, value in options.items()
    }
    rank = len(broadcast_shape(operands))
    operands = {name: with_rank(value, rank) for name, value in operands.items()}
    return on_shards(lambda _, shards: _loss(focal, shards)["loss"], ELEMENTWISE, operands)
