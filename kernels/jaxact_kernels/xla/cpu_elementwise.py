"""Two elementwise steps that XLA's CPU compiler needs spelled in its own way.

Each workaround was timed on JAX 0.12.2, and is harmless from 0.10.2 on.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, mlir

from jaxact_kernels.maths.series import EXP_COEFFICIENTS, LN2_HIGH, LN2_LOW, polynomial
from jaxact_kernels.xla.by_platform import elementwise_primitive, is_large, lowering_of
from jaxact_kernels.xla.inside_pallas import plain_inside_pallas
from jaxact_kernels.xla.partitioning import is_auto_partitioned

_LOG2_E = 1.4426950408889634
_ROUNDER = 1.5 * 2**23  # adding it leaves a float32's integer part in the low bits
_ROUNDER_BITS = 0x4B400000
_SHORT_ROW = 16


def exp_of_nonpositive(x: Array, for_backward: bool = False) -> Array:
    """`exp(x)` for `x <= 0`, to about 1 ULP. Subnormal results may be 0.

    The CPU's own `exp` is slower, and XLA stores its result for a second reader. A backward pass
    says `for_backward`, since computing it again costs less than that.
    """
    if x.dtype != jnp.float32:
        return jnp.exp(x)
    return plain_inside_pallas(
        functools.partial(_exp_p.bind, for_backward=for_backward), jnp.exp, x
    )


def _exp_on_cpu(x: Array, for_backward: bool) -> Array:
    if not is_large(x):
        return jnp.exp(x)
    # Both floors give 0. They differ so that XLA cannot merge the two passes' exponentials.
    floor = -88.25 if for_backward else -88.0
    x = jnp.where(x < floor, floor, x)
    exponent = jax.lax.bitcast_convert_type(x * _LOG2_E + _ROUNDER, jnp.int32) - _ROUNDER_BITS
    whole = exponent.astype(jnp.float32)
    r = (x - whole * LN2_HIGH) - whole * LN2_LOW
    power_of_two = jax.lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)
    return polynomial(r, EXP_COEFFICIENTS) * power_of_two


def in_one_loop(x: Array) -> Array:
    """`x`. On the CPU, the arithmetic that leads to it becomes one vectorised loop."""
    return plain_inside_pallas(_in_one_loop_p.bind, lambda x: x, x)


def _lower_in_one_loop(ctx: mlir.LoweringRuleContext, value: Any) -> Any:
    kind: Any = ctx.avals_in[0]
    is_whole = not (any(kind.sharding.spec) or is_auto_partitioned(ctx))

    def spelled(x: Array) -> Array:
        # This changes nothing, but XLA's vector library cannot take it and so stops here.
        # Otherwise it takes over the arithmetic on either side, and stores every operand.
        x = jax.lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)
        if is_whole and is_large(x) and x.ndim > 1 and x.shape[-1] < _SHORT_ROW:
            # LLVM vectorises only the innermost loop, so short rows run as one flat array.
            return _unfused(x.reshape(-1)).reshape(x.shape)
        return x

    return lowering_of(spelled)(ctx, value)


def _unfused(flat: Array) -> Array:
    """`flat`, in a way that ends the fusion that computes it."""
    if jax.__version_info__ >= (0, 11) or flat.dtype.itemsize < 4:
        return jax.lax.optimization_barrier(flat)
    # JAX 0.10.2 drops that barrier before it fuses, but keeps a branch that one has hidden. Its
    # 16-bit loops keep their rows either way.
    return jax.lax.cond(jax.lax.optimization_barrier(True), lambda x: x, jnp.zeros_like, flat)


_exp_p = elementwise_primitive(
    "jaxact_exp",
    lambda x, for_backward: jnp.exp(x),
    cpu=lowering_of(_exp_on_cpu),
)
_in_one_loop_p = elementwise_primitive("jaxact_in_one_loop", lambda x: x, cpu=_lower_in_one_loop)
ad.defjvp(
    _exp_p, lambda tangent, x, for_backward: tangent * _exp_p.bind(x, for_backward=for_backward)
)
ad.deflinear2(_in_one_loop_p, lambda cotangent, _: [_in_one_loop_p.bind(cotangent)])
