"""Power series for functions that cancel near zero, and that Pallas does not lower."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

LN2_HIGH = 0.693359375  # with so few bits that its multiples are exact in float32
LN2_LOW = -2.1219444005469057e-4
# A minimax fit of exp(r) for |r| <= log(2) / 2, good to 1 ULP of float32.
EXP_COEFFICIENTS = (1.0, 1.0, 0.49999994, 0.1666652, 0.041668404, 0.008368899, 0.0013814222)


def polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    """`coefficients[0] + coefficients[1] * x + ...`, by Horner's rule."""
    value = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        value = value * x + coefficient
    return value


def log1p_small(x: Array) -> Array:
    """`log(1 + x)` for `-0.5 <= x <= 1`, as `2 * atanh(x / (2 + x))`."""
    count = 16 if x.dtype == jnp.float64 else 6
    s = x / (2.0 + x)
    square = s * s
    tail = square * polynomial(square, [2 / (2 * k + 3) for k in range(count)])
    return x - s * (x - tail)


def log1p(x: Array) -> Array:
    """`log(1 + x)` for `x >= -0.5`."""
    return jnp.where(x < 1.0, log1p_small(x), jnp.log(1.0 + x))


def exp_remainder(x: Array) -> Array:
    """`exp(x) - 1 - x` for `|x| <= 0.5`."""
    count = 14 if x.dtype == jnp.float64 else 8
    return x * x * polynomial(x, [1 / math.factorial(k + 2) for k in range(count)])
