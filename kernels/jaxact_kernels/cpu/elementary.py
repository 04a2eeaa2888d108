"""exp, log and tanh from arithmetic and bits. LLVM's own would call libm for each lane."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxact_kernels.cpu.graph import Node, apply, at_least, at_most, constant, where
from jaxact_kernels.maths.series import (
    EXP_COEFFICIENTS,
    LN2_HIGH,
    LN2_LOW,
    log1p_by_quotient,
    polynomial,
)


class _Format(NamedTuple):
    integer: type
    fraction_bits: int
    bias: int
    ln2_high: float  # with so few bits that its multiples are exact
    ln2_low: float
    exp_coefficients: tuple[float, ...]  # for arguments within log(2) / 2 of zero

    @property
    def rounder(self) -> float:
        """Adding this rounds to an integer, and leaves its biased exponent in the low bits."""
        return 1.5 * 2**self.fraction_bits + self.bias


_FORMATS = {
    4: _Format(np.int32, 23, 127, LN2_HIGH, LN2_LOW, EXP_COEFFICIENTS),
    8: _Format(
        np.int64,
        52,
        1023,
        0.6931471803691238,
        1.9082149292705877e-10,
        tuple(1 / math.factorial(power) for power in range(14)),
    ),
}
EXP_TABLE = [2 ** (k / 16) for k in range(16)]
_polynomial: Any = polynomial
_log1p_by_quotient: Any = log1p_by_quotient


def _reduced(x: Node) -> tuple[Node, Node]:
    """`n + rounder` and `r`, where `x = n * log(2) + r`. At the floor of `n`, `2**n` is 0."""
    form = _FORMATS[x.dtype.itemsize]
    x = at_least(x, -form.bias * math.log(2))
    shifted = x * (1 / math.log(2)) + form.rounder
    n = shifted - form.rounder
    return shifted, apply("fma", n, -form.ln2_low, apply("fma", n, -form.ln2_high, x))


def _power_of_two(shifted: Node) -> Node:
    form = _FORMATS[shifted.dtype.itemsize]
    return (shifted.view(form.integer) << form.fraction_bits).view(shifted.dtype)


def exp_of_gap(x: Node) -> Node:
    """`exp(x)` for `x <= 0`, to 1 ULP. Subnormal results may be 0."""
    shifted, r = _reduced(x)
    return _polynomial(r, _FORMATS[x.dtype.itemsize].exp_coefficients) * _power_of_two(shifted)


def exp_of_gap_by_table(x: Node) -> Node:
    """The same in fewer steps, for float32 on AVX-512, where a register holds `EXP_TABLE`."""
    x, rounder = at_least(x, -110.0), 1.5 * 2**23 / len(EXP_TABLE)
    shifted = x * (1 / math.log(2)) + rounder
    n = shifted - rounder  # in sixteenths
    r = apply("fma", n, -LN2_LOW, apply("fma", n, -LN2_HIGH, x))
    entry = apply("exp_table_entry", shifted)
    near_one = apply("fma", entry * r, _polynomial(r, (1.0, 0.5000163, 1 / 6)), entry)
    return apply("scale_by_floor", near_one, n)


def exp(x: Node) -> Node:
    form = _FORMATS[x.dtype.itemsize]
    shifted, r = _reduced(at_most(x, (form.bias + 2) * math.log(2)))
    near_one = _polynomial(r, form.exp_coefficients)
    # The largest results need a power of two that is itself too large.
    large = x > 2.0
    scaled = near_one * _power_of_two(where(large, shifted - 2.0, shifted))
    return where(large, scaled * 4.0, scaled)


def expm1_of_gap(x: Node) -> Node:
    """`exp(x) - 1` for `x <= 0`. All but its last steps are those of `exp_of_gap`."""
    shifted, r = _reduced(x)
    power = _power_of_two(shifted)
    remainder = _polynomial(r, _FORMATS[x.dtype.itemsize].exp_coefficients[2:])
    return apply("fma", apply("fma", r * r, remainder, r), power, power - 1.0)


def tanh(x: Node) -> Node:
    m = expm1_of_gap(abs(x) * -2.0)
    return apply("copysign", m / (m + 2.0), x)


def log(x: Node) -> Node:
    """`log(x)`. A subnormal `x` counts as 0, as it does in XLA."""
    form = _FORMATS[x.dtype.itemsize]
    bits = x.view(form.integer)
    n = (bits - np.array(math.sqrt(0.5), x.dtype).view(form.integer).item()) >> form.fraction_bits
    near_one, whole = (bits - (n << form.fraction_bits)).view(x.dtype), n.astype(x.dtype)
    low = apply("fma", whole, form.ln2_low, _log1p_by_quotient(near_one - 1.0))
    value = where(x < math.inf, apply("fma", whole, form.ln2_high, low), x)
    not_positive = where(x < 0.0, math.nan, constant(-math.inf, x.dtype))
    return where(x < float(np.finfo(x.dtype).tiny), not_positive, value)


FUNCTIONS = {function.__name__: function for function in (exp_of_gap, expm1_of_gap, exp, log, tanh)}
