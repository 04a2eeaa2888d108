"""Sigmoid cross-entropy and the focal loss, for labels that do not exclude each other."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments.arrays import as_floats, as_mask, broadcast_shape, same_precision, with_rank
from jaxact._arguments.calls import compiled
from jaxact._arguments.options import ALPHA, GAMMA, POS_WEIGHT, TWO
from jaxact._functions.elementwise import ELEMENTWISE
from jaxact._functions.sigmoid import exact_softplus
from jaxact._rows.arithmetic import apply_weight
from jaxact._rows.derivatives import Backward, differentiable
from jaxact._rows.sharding import on_shards
from jaxact_kernels.maths.precision import widen, working_dtype
from jaxact_kernels.maths.series import exp_remainder
from jaxact_kernels.xla.cpu_elementwise import exp_of_nonpositive, in_one_loop
from jaxact_kernels.xla.logarithms import log, log1p_of_fraction


def sigmoid_binary_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    pos_weight: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """`-pos_weight * y * log(p) - (1 - y) * log(1 - p)`, for `p = sigmoid(logits)`, elementwise.

    An infinite logit costs 0 if its label agrees, else `+inf`.

    Args:
        logits: Log-odds.
        labels: The targets `y`, from 0 to 1.
        pos_weight: The weight of positives; for one per label, shaped like the last axis.
        where: False marks a missing label: loss and gradient are 0, whatever the inputs hold.

    Returns:
        One loss per logit, in at least float32.

    Raises:
        ValueError: If shapes do not broadcast.

    Examples:
        >>> logits, labels = jnp.array([2.0, 2.0, 2.0]), jnp.array([1.0, 0.0, jnp.nan])
        >>> print(jaxact.sigmoid_binary_cross_entropy(logits, labels, where=~jnp.isnan(labels)))
        [0.127 2.127 0.   ]
    """
    return _cross_entropy(False, logits, labels, where, POS_WEIGHT.checked(pos_weight), None, None)


def sigmoid_focal_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    alpha: ArrayLike | None = None,
    gamma: ArrayLike = TWO,
    where: ArrayLike | None = None,
) -> Array:
    """Sigmoid cross-entropy times `miss**gamma`, where `miss = y * (1 - p) + (1 - y) * p`.

    The edge cases and the other arguments are those of `sigmoid_binary_cross_entropy`.

    Args:
        alpha: From 0 to 1. If given, also multiplies by `alpha * y + (1 - alpha) * (1 - y)`.
        gamma: At least 0. The larger, the less easy examples count.

    Returns:
        One loss per logit, in at least float32.

    Raises:
        ValueError: If shapes do not fit, or an option is out of range.

    Examples:
        >>> print(jaxact.sigmoid_focal_loss(jnp.array([2.0, -2.0]), jnp.array([1.0, 1.0])))
        [0.002 1.65 ]
    """
    return _focal(True, logits, labels, where, None, ALPHA.checked(alpha), GAMMA.checked(gamma))


class _Operands(NamedTuple):
    logits: Array
    labels: Array
    where: Array | None = None
    pos_weight: Array | None = None
    alpha: Array | None = None
    gamma: Array | None = None

    def masked(self, value: Array) -> Array:
        return value if self.where is None else jnp.where(self.where, value, 0.0)


class _Pair:
    """A logit and its label, seen from the side that the logit favours. Safe to differentiate."""

    def __init__(self, operands: _Operands) -> None:
        self.pos_weight, self.alpha, self.gamma = (
            operands.pos_weight,
            operands.alpha,
            operands.gamma,
        )
        self.x = operands.masked(widen(operands.logits))
        self.y = operands.masked(widen(operands.labels))
        self.positive = self.x >= 0.0
        # `abs` would give second derivatives of 0 at a logit of 0.
        self.margin = self.signed(self.x)
        self.odds = exp_of_nonpositive(-self.margin)  # against the favoured side, at most 1
        yes = self.y if self.pos_weight is None else self.y * self.pos_weight
        self.right = jnp.where(self.positive, yes, 1.0 - self.y)
        self.wrong = jnp.where(self.positive, 1.0 - self.y, yes)

    def signed(self, value: Array) -> Array:
        return jnp.where(self.positive, value, -value)

    def cross_entropy(self) -> Array:
        return (self.right + self.wrong) * log1p_of_fraction(self.odds) + apply_weight(
            self.wrong, self.margin
        )

    def cross_entropy_slope(self) -> Array:
        # At a small margin the odds round to 1, and a label of 0.5 would leave only their error.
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
        if self.gamma is None:
            return miss * miss
        gamma, vanished = self.gamma, miss < jnp.finfo(miss.dtype).tiny
        power = jnp.where(vanished, 1.0, miss) ** gamma
        return jnp.where(vanished & (gamma > 0.0), 0.0, power)

    def balance(self) -> Array | float:
        alpha = self.alpha
        return 1.0 if alpha is None else alpha * self.y + (1.0 - alpha) * (1.0 - self.y)

    def over_miss(self, value: Array) -> Array:
        """`value / miss`, scaled so that its derivatives do not square a tiny number."""
        miss = self.miss()
        miss = jnp.where(miss < jnp.finfo(miss.dtype).tiny, 1.0, miss)
        unit = jax.lax.stop_gradient(1.0 / miss)
        return (value * unit) / (miss * unit)


def _cross_entropy_slopes(pair: _Pair) -> _Operands:
    if pair.pos_weight is None:
        return _Operands(pair.cross_entropy_slope(), -pair.x)
    miss_cost = exact_softplus(-pair.x)
    label_slope = apply_weight(pair.pos_weight, miss_cost) - exact_softplus(pair.x)
    return _Operands(
        pair.cross_entropy_slope(), label_slope, pos_weight=apply_weight(pair.y, miss_cost)
    )


def _focal_slopes(pair: _Pair) -> _Operands:
    loss, focus, balance = pair.cross_entropy(), pair.focus(), pair.balance()
    gamma, total = 2.0 if pair.gamma is None else pair.gamma, 1.0 + pair.odds
    miss_slope = (1.0 - 2.0 * pair.y) * pair.odds / (total * total)
    focus_slope = gamma * apply_weight(pair.over_miss(miss_slope), loss)
    label_slope = -pair.x - gamma * jnp.tanh(0.5 * pair.x) * pair.over_miss(loss)
    unbalanced, miss = focus * loss, pair.miss()
    slopes = _Operands(
        (balance * focus) * (pair.cross_entropy_slope() + focus_slope),
        apply_weight(balance * focus, label_slope),
    )
    if pair.gamma is not None:
        log_miss = log(jnp.where(miss > 0.0, miss, 1.0))
        slopes = slopes._replace(gamma=apply_weight(balance * log_miss, unbalanced))
    if pair.alpha is not None:
        slopes = slopes._replace(
            labels=slopes.labels + apply_weight(2.0 * pair.alpha - 1.0, unbalanced),
            alpha=apply_weight(2.0 * pair.y - 1.0, unbalanced),
        )
    return slopes


def _forward(is_focal: bool, operands: _Operands) -> Array:
    pair = _Pair(operands)
    loss = pair.cross_entropy()
    if is_focal:
        loss = apply_weight(pair.balance() * pair.focus(), loss)
    return operands.masked(in_one_loop(loss))


def _backward(is_focal: bool, step: Backward[_Operands, Array]) -> _Operands:
    def gradient(is_wanted: bool, slope: Array) -> Array | None:
        return step.operands.masked(in_one_loop(step.cotangents * slope)) if is_wanted else None

    slopes = (_focal_slopes if is_focal else _cross_entropy_slopes)(_Pair(step.operands))
    return jax.tree.map(gradient, step.wanted, slopes)


_rule = differentiable(_forward, _backward)


def binary_cross_entropy(
    x: Array, labels: Array, where: Array | None, pos_weight: Array | None
) -> Array:
    """The loss of checked operands of one rank, on one device."""
    return _rule(False, _Operands(x, labels, where, pos_weight))


def _loss(
    is_focal: bool,
    logits: ArrayLike,
    labels: ArrayLike,
    where: ArrayLike | None,
    pos_weight: ArrayLike | None,
    alpha: ArrayLike | None,
    gamma: ArrayLike | None,
) -> Array:
    x = as_floats("logits", logits)
    x, y = same_precision(x, as_floats("labels", labels, beside=x))
    dtype = working_dtype(x.dtype)
    options = (
        POS_WEIGHT.as_array(pos_weight, dtype),
        ALPHA.as_array(alpha, dtype),
        GAMMA.as_array(gamma, dtype),
    )
    operands = _Operands(x, y, as_mask(where), *options)
    operands = with_rank(operands, len(broadcast_shape(operands._asdict())))
    return on_shards(lambda _, shards: _rule(is_focal, shards), ELEMENTWISE, operands)


_cross_entropy = compiled("sigmoid_binary_cross_entropy")(_loss)
_focal = compiled("sigmoid_focal_loss")(_loss)
