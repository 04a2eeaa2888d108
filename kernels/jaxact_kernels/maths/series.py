"""Power series for functions that cancel near zero, that Pallas lacks, or that a TPU rounds."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

LN2_HIGH = 0.693359375  # with so few bits that its multiples are exact in float32
LN2_LOW = -2.1219444005469057e-4
_SQRT_HALF_BITS = 0x3F3504F3
# A minimax fit of exp(r) for |r| <= log(2) / 2, good to 1 ULP of float32.
EXP_COEFFICIENTS = (1.0, 1.0, 0.49999994, 0.1666652, 0.041668404, 0.008368899, 0.0013814222)
# One of (log1p(r) - r) / r**2 for -0.3 <= r <= 0.42.
_LOG1P_COEFFICIENTS = (
    *(-0.49999985, 0.33333316, -0.250018, 0.20002784, -0.16604),
    *(0.14161865, -0.13267457, 0.13049634, -0.077415265),
)


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """`coefficients[0] + coefficients[1] * x + ...`, by Horner's rule."""
    value = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        value = value * x + coefficient
    return value


def log1p_small(x: Array) -> Array:
    """`log(1 + x)` for `-0.5 <= x <= 1`."""
    if x.dtype == jnp.float64:
        return log1p_by_quotient(x)
    # There is no division, whose result XLA's CPU compiler would store (JAX 0.10.2). Instead 1 + x
    # is halved or doubled into the polynomial's range.
    halvings = jnp.where(x > 0.42, 1.0, jnp.where(x < -0.3, -1.0, jnp.zeros_like(x)))
    r = jnp.where(x > 0.42, 0.5 * x - 0.5, jnp.where(x < -0.3, 2.0 * x + 1.0, x))
    return _log_of_parts(r, halvings)


def _log_of_parts(r: Array, exponent: Array) -> Array:
    """`log((1 + r) * 2**exponent)` in float32, for `-0.3 <= r <= 0.42`."""
    tail = r * r * polynomial(r, _LOG1P_COEFFICIENTS) + exponent * LN2_LOW
    return (r + tail) + exponent * LN2_HIGH


def log1p_by_quotient(x: Array) -> Array:
    """`log1p_small` as `2 * atanh(x / (2 + x))`, in arithmetic operators alone."""
    s = x / (2.0 + x)
    return x - s * (x - _atanh_tail(s))


def twice_atanh(x: Array) -> Array:
    """`log((1 + x) / (1 - x))` for `|x| <= 1 / 3`."""
    return x * (2.0 + _atanh_tail(x))


def _atanh_tail(x: Array) -> Array:
    """`2 * atanh(x) / x - 2`."""
    count = 16 if x.dtype == jnp.float64 else 6
    square = x * x
    return square * polynomial(square, [2 / (2 * k + 3) for k in range(count)])


def log(x: Array) -> Array:
    """`log(x)` to about 1 ULP. A subnormal `x` counts as 0."""
    if x.dtype == jnp.float64:
        return jnp.log(x)
    bits = lax.bitcast_convert_type(x, jnp.int32)
    exponent = (bits - _SQRT_HALF_BITS) >> 23
    near_one = lax.bitcast_convert_type(bits - (exponent << 23), x.dtype)
    value = _log_of_parts(near_one - 1.0, exponent.astype(x.dtype))
    otherwise = jnp.where(x < 0.0, jnp.nan, jnp.where(x < 1.0, -jnp.inf, x))
    return jnp.where((x >= float(jnp.finfo(x.dtype).tiny)) & (x < jnp.inf), value, otherwise)


def log1p(x: Array, log: Callable[[Array], Array] = log) -> Array:
    """`log(1 + x)`."""
    is_small = (x >= -0.5) & (x < 1.0)
    return jnp.where(is_small, log1p_small(jnp.where(is_small, x, 0.0)), log(1.0 + x))


def exp_remainder(x: Array) -> Array:
    """`exp(x) - 1 - x` for `|x| <= 0.5`."""
    count = 14 if x.dtype == jnp.float64 else 8
    return x * x * polynomial(x, [1 / math.factorial(k + 2) for k in range(count)])


def expm1(x: Array, exp: Array) -> Array:
    """`exp(x) - 1` for `x <= 0`, given `exp(x)`. It is safe to differentiate."""
    near = jnp.where(x > -0.5, x, 0.0)
    return jnp.where(x > -0.5, near + exp_remainder(near), exp - 1.0)
