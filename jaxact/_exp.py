"""`exp` for arguments that are not positive, spelled on the CPU so that XLA vectorises it.

XLA's own is slower there, falls to scalar calls on short rows, and is written
to memory whenever two results share it.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxact._cpu import WORTH_RESPELLING
from jaxact_kernels.maths.series import polynomial

_LOG2_E = 1.4426950408889634
_LN2_HIGH = 0.693359375  # few bits, so that its multiples are exact
_LN2_LOW = -2.1219444005469057e-4
_ROUNDER = 1.5 * 2**23  # adding it leaves a float32's integer part in the low bits
_ROUNDER_BITS = 0x4B400000
# The minimax fit of (exp(r) - 1 - r) / r**2 for |r| <= log(2) / 2.
_REMAINDER = (0.49999994, 0.1666652, 0.041668404, 0.008368899, 0.0013814222)

_decay_p = Primitive("jaxact_exp")


def decay(x: Array, afresh: bool = False) -> Array:
    """`exp(x)` for `x <= 0`, to about 1 ULP. Subnormal results may be 0.

    A backward pass asks for it `afresh`: storing the forward pass's costs more than computing it.
    """
    return _decay_p.bind(x, afresh=afresh) if x.dtype == jnp.float32 else jnp.exp(x)


def _on_cpu(x: Array, afresh: bool) -> Array:
    if jax.export.is_symbolic_dim(x.size) or x.size < WORTH_RESPELLING:
        return jnp.exp(x)
    # At either floor the power of two below is 0. Having two keeps XLA from sharing the result.
    floor = -88.25 if afresh else -88.0
    x = jnp.where(x < floor, floor, x)
    exponent = jax.lax.bitcast_convert_type(x * _LOG2_E + _ROUNDER, jnp.int32) - _ROUNDER_BITS
    whole = exponent.astype(jnp.float32)
    r = (x - whole * _LN2_HIGH) - whole * _LN2_LOW
    power_of_two = jax.lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)
    return polynomial(r, (1.0, 1.0, *_REMAINDER)) * power_of_two


_decay_p.def_abstract_eval(lambda x, afresh: x)
_decay_p.def_impl(functools.partial(xla.apply_primitive, _decay_p))
ad.defjvp(_decay_p, lambda tangent, x, afresh: tangent * decay(x, afresh))
batching.defvectorized(_decay_p)
mlir.register_lowering(
    _decay_p, mlir.lower_fun(lambda x, afresh: jnp.exp(x), multiple_results=False)
)
mlir.register_lowering(_decay_p, mlir.lower_fun(_on_cpu, multiple_results=False), platform="cpu")
