"""The sigmoid family. These stay plain XLA, so that they fuse with their neighbours."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments import as_floats, is_complex
from jaxact._cpu_elementwise import decay, in_one_loop
from jaxact._derivatives import Backward, differentiable
from jaxact_kernels.maths.program import Tile, narrow, widen
from jaxact_kernels.maths.series import exp_remainder, log1p_small

Elementwise = Callable[[Array], Array]


def _with_slope(
    value: Elementwise, slope: Elementwise, end: Elementwise = lambda x: x
) -> Elementwise:
    """`value` with the derivative `slope`, both computed in the working dtype and rounded once.

    Both passes finish with `end`, which a function that is itself a slope does without.
    """

    def forward(_: None, operands: Tile) -> Tile:
        return {"y": end(narrow(value(widen(operands["x"])), operands["x"].dtype))}

    def backward(_: None, step: Backward) -> Tile:
        x = step.operands["x"]
        return {"x": end((widen(step.cotangents["y"]) * slope(widen(x))).astype(x.dtype))}

    rule = differentiable(forward, backward)
    return lambda x: rule(None, {"x": x})["y"]


def _softplus_value(x: Array) -> Array:
    return jnp.maximum(x, 0.0) + log1p_small(decay(-jnp.abs(x)))


def _sigmoid_value(x: Array, afresh: bool = False) -> Array:
    e = decay(-jnp.abs(x), afresh)
    return jnp.where(x >= 0.0, 1.0, e) / (1.0 + e)


def _sigmoid_slope_value(x: Array) -> Array:
    e = decay(-jnp.abs(x), afresh=True)
    return e / (1.0 + e * (2.0 + e))


def _logit_value(p: Array) -> Array:
    central = (p > 1 / 3) & (p < 2 / 3)
    return jnp.where(central, log1p_small((2.0 * p - 1.0) / (1.0 - p)), jnp.log(p / (1.0 - p)))


def _one_minus_exp(x: Array) -> Array:
    """`1 - exp(-x)`."""
    return jnp.where(jnp.abs(x) < 0.5, x - exp_remainder(-x), 1.0 - jnp.exp(-x))


def _log1mexp_value(x: Array) -> Array:
    return jnp.where(x < math.log(2), jnp.log(_one_minus_exp(x)), log1p_small(-jnp.exp(-x)))


_sigmoid_slope: Elementwise = _with_slope(
    _sigmoid_slope_value, lambda x: -_sigmoid_slope(x) * jnp.tanh(0.5 * x)
)
_sigmoid = _with_slope(_sigmoid_value, _sigmoid_slope, in_one_loop)
_softplus_slope = _with_slope(functools.partial(_sigmoid_value, afresh=True), _sigmoid_slope)
exact_softplus = _with_slope(_softplus_value, _softplus_slope, in_one_loop)
_log_sigmoid = _with_slope(
    lambda x: -_softplus_value(-x), lambda x: _softplus_slope(-x), in_one_loop
)
_logit = _with_slope(_logit_value, lambda p: 1.0 / (p * (1.0 - p)), in_one_loop)
_log1mexp_slope: Elementwise = _with_slope(
    lambda x: jnp.exp(-x) / _one_minus_exp(x),
    lambda x: -_log1mexp_slope(x) * (1.0 + _log1mexp_slope(x)),
)
_log1mexp = _with_slope(_log1mexp_value, _log1mexp_slope, in_one_loop)


@jax.jit
def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`: a probability from its log-odds. 0 and 1 at `-inf` and `+inf`.

    The derivatives keep their digits in both tails, where the value has rounded to 1.

    >>> print(jaxact.sigmoid(jnp.array([-0.5, 1.2, -0.1, 2.4])))
    [0.378 0.769 0.475 0.917]
    >>> print(f"{jax.grad(jaxact.sigmoid)(17.0):.4e}")
    4.1399e-08
    """
    return jax.nn.sigmoid(x) if is_complex(x) else _sigmoid(as_floats("x", x))


@jax.jit
def softplus(x: ArrayLike) -> Array:
    """`log(1 + exp(x))`, without overflow. 0 at `-inf`, and `+inf` at `+inf`.

    >>> print(jaxact.softplus(jnp.array([-2.0, 0.0, 200.0])))
    [  0.127   0.693 200.   ]
    """
    return jax.nn.softplus(x) if is_complex(x) else exact_softplus(as_floats("x", x))


@jax.jit
def log_sigmoid(x: ArrayLike) -> Array:
    """`log(sigmoid(x))`, which is `-softplus(-x)`. `-inf` at `-inf`, and 0 at `+inf`.

    >>> print(jaxact.log_sigmoid(jnp.array([-200.0, 0.0, 2.0])))
    [-200.      -0.693   -0.127]
    """
    return jax.nn.log_sigmoid(x) if is_complex(x) else _log_sigmoid(as_floats("x", x))


@jax.jit
def logit(x: ArrayLike) -> Array:
    """`log(x / (1 - x))`, the inverse of `sigmoid`. Infinite at 0 and 1, and NaN beyond them.

    >>> print(jaxact.logit(jnp.array([0.0, 0.5, 0.9])))
    [ -inf 0.    2.197]
    """
    return _logit(as_floats("x", x))


@jax.jit
def log1mexp(x: ArrayLike) -> Array:
    """`log(1 - exp(-x))`, accurate at both ends. `-inf` at 0, 0 at `+inf`, and NaN below 0.

    >>> print(jaxact.log1mexp(jnp.array([1e-10, 1.0])))
    [-23.026  -0.459]
    """
    return jax.nn.log1mexp(x) if is_complex(x) else _log1mexp(as_floats("x", x))
