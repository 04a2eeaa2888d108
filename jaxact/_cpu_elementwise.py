"""Two elementwise steps that XLA's CPU back end needs spelled in its own way."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxact import _cpu
from jaxact_kernels.maths.series import polynomial

_LOG2_E = 1.4426950408889634
_LN2_HIGH = 0.693359375  # few bits, so that its multiples are exact
_LN2_LOW = -2.1219444005469057e-4
_ROUNDER = 1.5 * 2**23  # adding it leaves a float32's integer part in the low bits
_ROUNDER_BITS = 0x4B400000
# The minimax fit of (exp(r) - 1 - r) / r**2 for |r| <= log(2) / 2.
_REMAINDER = (0.49999994, 0.1666652, 0.041668404, 0.008368899, 0.0013814222)


def decay(x: Array, afresh: bool = False) -> Array:
    """`exp(x)` for `x <= 0`, to about 1 ULP. Subnormal results may be 0.

    The CPU's own `exp` is slower, and scalar on short rows. A backward pass asks for it `afresh`:
    storing the forward pass's costs more than computing it.
    """
    return _decay_p.bind(x, afresh=afresh) if x.dtype == jnp.float32 else jnp.exp(x)


def _decay_on_cpu(x: Array, afresh: bool) -> Array:
    if jax.export.is_symbolic_dim(x.size) or x.size < _cpu.WORTH_RESPELLING:
        return jnp.exp(x)
    # At either floor the power of two below is 0. Having two keeps XLA from sharing the result.
    floor = -88.25 if afresh else -88.0
    x = jnp.where(x < floor, floor, x)
    exponent = jax.lax.bitcast_convert_type(x * _LOG2_E + _ROUNDER, jnp.int32) - _ROUNDER_BITS
    whole = exponent.astype(jnp.float32)
    r = (x - whole * _LN2_HIGH) - whole * _LN2_LOW
    power_of_two = jax.lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)
    return polynomial(r, (1.0, 1.0, *_REMAINDER)) * power_of_two


def in_one_loop(x: Array) -> Array:
    """`x`. On the CPU, the arithmetic that leads to it becomes one vectorised loop."""
    return _in_one_loop_p.bind(x)


def _lower_in_one_loop(ctx: mlir.LoweringRuleContext, value: Any) -> Any:
    flatten = _cpu.applies(ctx) and ctx.avals_in[0].ndim > 1  # type: ignore[attr-defined]

    def spelled(x: Array) -> Array:
        return _cpu.flat_if_short(_cpu.opaque(x)) if flatten else _cpu.opaque(x)

    return mlir.lower_fun(spelled, multiple_results=False)(ctx, value)


def _primitive(name: str, elsewhere: Callable[..., Array], cpu_rule: Any) -> Primitive:
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda x, **_: x)
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, mlir.lower_fun(elsewhere, multiple_results=False))
    mlir.register_lowering(primitive, cpu_rule, platform="cpu")
    return primitive


_decay_p = _primitive(
    "jaxact_exp",
    lambda x, afresh: jnp.exp(x),
    mlir.lower_fun(_decay_on_cpu, multiple_results=False),
)
_in_one_loop_p = _primitive("jaxact_in_one_loop", lambda x: x, _lower_in_one_loop)
ad.defjvp(_decay_p, lambda tangent, x, afresh: tangent * decay(x, afresh))
ad.deflinear2(_in_one_loop_p, lambda cotangent, _: [in_one_loop(cotangent)])
