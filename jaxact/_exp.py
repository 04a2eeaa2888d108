"""`exp` for arguments that are not positive, spelled on the CPU so that XLA vectorises it.

XLA's own costs twice the instructions there, falls to scalar calls on short rows, and is written
to memory whenever two results share it.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxact_kernels.maths.series import polynomial

_LOG2_E = 1.4426950408889634
_LN2_HIGH, _LN2_LOW = (
    0.693359375,
    -2.1219444005469057e-4,
)  # few bits in the first: products are exact
_ROUNDER = 1.5 * 2**23  # adding it leaves a float32's integer part in the low bits
_ROUNDER_BITS = 0x4B400000
# The minimax fit of (exp(r) - 1 - r) / r**2 for |r| <= log(2) / 2.
_REMAINDER = (0.49999994, 0.1666652, 0.041668404, 0.008368899, 0.0013814222)

_decay_p = Primitive("jaxact_exp")


def decay(x: Array) -> Array:
    """`exp(x)` for `x <= 0`, within 1 ULP. Subnormal results may be 0."""
    return _decay_p.bind(x) if x.dtype == jnp.float32 else jnp.exp(x)


def _in_arithmetic(x: Array) -> Array:
    x = jnp.where(x < -88.0, -88.0, x)  # where the power of two below becomes 0
    exponent = jax.lax.bitcast_convert_type(x * _LOG2_E + _ROUNDER, jnp.int32) - _ROUNDER_BITS
    whole = exponent.astype(jnp.float32)
    r = (x - whole * _LN2_HIGH) - whole * _LN2_LOW
    power_of_two = jax.lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)
    return polynomial(r, (1.0, 1.0, *_REMAINDER)) * power_of_two


_decay_p.def_abstract_eval(lambda x: x)
_decay_p.def_impl(functools.partial(xla.apply_primitive, _decay_p))
ad.defjvp(_decay_p, lambda tangent, x: tangent * decay(x))
batching.defvectorized(_decay_p)
mlir.register_lowering(_decay_p, mlir.lower_fun(jnp.exp, multiple_results=False))
mlir.register_lowering(
    _decay_p, mlir.lower_fun(_in_arithmetic, multiple_results=False), platform="cpu"
)
