"""The sigmoid family. These stay plain XLA, so that they fuse with their neighbours."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments.arrays import as_jit_argument
from jaxact._functions.elementwise import Elementwise, compiled_elementwise, with_slope
from jaxact_kernels.maths.series import expm1, log1p_small, twice_atanh
from jaxact_kernels.xla.cpu_elementwise import exp_of_nonpositive, in_one_loop
from jaxact_kernels.xla.logarithms import log, log1p_of_fraction


def _softplus_value(x: Array) -> Array:
    return jnp.maximum(x, 0.0) + log1p_of_fraction(exp_of_nonpositive(-jnp.abs(x)))


def _sigmoid_value(x: Array, for_backward: bool = False) -> Array:
    e = exp_of_nonpositive(-jnp.abs(x), for_backward)
    return jnp.where(x >= 0.0, 1.0, e) / (1.0 + e)


def _sigmoid_slope_value(x: Array) -> Array:
    e = exp_of_nonpositive(-jnp.abs(x), for_backward=True)
    return e / (1.0 + e * (2.0 + e))


def _logit_value(p: Array) -> Array:
    central = (p > 1 / 3) & (p < 2 / 3)
    return jnp.where(central, twice_atanh(2.0 * p - 1.0), log(p / (1.0 - p)))


def _log1mexp_value(x: Array) -> Array:
    e = exp_of_nonpositive(-jnp.abs(x))
    value = jnp.where(x < math.log(2), log(-expm1(-jnp.abs(x), e)), log1p_small(-e))
    return jnp.where(x < 0.0, jnp.nan, value)


def _log1mexp_slope_value(x: Array) -> Array:
    """`1 / (exp(x) - 1)`."""
    e = exp_of_nonpositive(-jnp.abs(x), for_backward=True)
    return jnp.where(jnp.signbit(x), -1.0, e) / jnp.abs(expm1(-jnp.abs(x), e))


sigmoid_slope: Elementwise = with_slope(
    _sigmoid_slope_value, lambda x: -sigmoid_slope(x) * jnp.tanh(0.5 * x)
)
exact_sigmoid = with_slope(_sigmoid_value, sigmoid_slope, in_one_loop)
_softplus_slope = with_slope(functools.partial(_sigmoid_value, for_backward=True), sigmoid_slope)
exact_softplus = with_slope(_softplus_value, _softplus_slope, in_one_loop)
_log_sigmoid = with_slope(
    lambda x: -_softplus_value(-x), lambda x: _softplus_slope(-x), in_one_loop
)
_logit = with_slope(_logit_value, lambda p: 1.0 / (p * (1.0 - p)), in_one_loop)
_log1mexp_slope: Elementwise = with_slope(
    _log1mexp_slope_value,
    lambda x: -_log1mexp_slope(x) * (1.0 + _log1mexp_slope(x)),
)
_log1mexp = with_slope(_log1mexp_value, _log1mexp_slope, in_one_loop)


_compiled_sigmoid = compiled_elementwise("sigmoid", exact_sigmoid, jax.nn.sigmoid)
_compiled_softplus = compiled_elementwise("softplus", exact_softplus, jax.nn.softplus)
_compiled_log_sigmoid = compiled_elementwise("log_sigmoid", _log_sigmoid, jax.nn.log_sigmoid)
_compiled_logit = compiled_elementwise("logit", _logit, None)
_compiled_log1mexp = compiled_elementwise("log1mexp", _log1mexp, jax.nn.log1mexp)


def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`: a probability from its log-odds. 0 and 1 at `-inf` and `+inf`.

    The derivatives keep their digits in both tails, where the value has rounded to 1.

    Returns:
        An array like `x`.

    Examples:
        >>> print(jaxact.sigmoid(jnp.array([-0.5, 1.2, -0.1, 2.4])))
        [0.378 0.769 0.475 0.917]
        >>> print(f"{jax.grad(jaxact.sigmoid)(17.0):.4e}")
        4.1399e-08
    """
    return _compiled_sigmoid(as_jit_argument(x))


def softplus(x: ArrayLike) -> Array:
    """`log(1 + exp(x))`, without overflow. 0 at `-inf`, and `+inf` at `+inf`.

    Returns:
        An array like `x`.

    Examples:
        >>> print(jaxact.softplus(jnp.array([-2.0, 0.0, 200.0])))
        [  0.127   0.693 200.   ]
    """
    return _compiled_softplus(as_jit_argument(x))


def log_sigmoid(x: ArrayLike) -> Array:
    """`log(sigmoid(x))`, which is `-softplus(-x)`. `-inf` at `-inf`, and 0 at `+inf`.

    Returns:
        An array like `x`.

    Examples:
        >>> print(jaxact.log_sigmoid(jnp.array([-200.0, 0.0, 2.0])))
        [-200.      -0.693   -0.127]
    """
    return _compiled_log_sigmoid(as_jit_argument(x))


def logit(x: ArrayLike) -> Array:
    """`log(x / (1 - x))`, the inverse of `sigmoid`. Infinite at 0 and 1, and NaN beyond them.

    Returns:
        An array like `x`.

    Raises:
        TypeError: If `x` is complex.

    Examples:
        >>> print(jaxact.logit(jnp.array([0.0, 0.5, 0.9])))
        [ -inf 0.    2.197]
    """
    return _compiled_logit(as_jit_argument(x))


def log1mexp(x: ArrayLike) -> Array:
    """`log(1 - exp(-x))`, accurate at both ends. `-inf` at 0, 0 at `+inf`, and NaN below 0.

    Returns:
        An array like `x`.

    Examples:
        >>> print(jaxact.log1mexp(jnp.array([1e-10, 1.0])))
        [-23.026  -0.459]
    """
    return _compiled_log1mexp(as_jit_argument(x))
