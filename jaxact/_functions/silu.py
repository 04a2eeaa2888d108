"""`silu`."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments.arrays import as_jit_argument
from jaxact._functions.elementwise import compiled_elementwise, with_slope
from jaxact._functions.sigmoid import sigmoid_slope
from jaxact_kernels.maths.logits import VANISHING_GAP
from jaxact_kernels.xla.cpu_elementwise import exp_of_nonpositive, in_one_loop

# Beyond this, exp(-|x|) may be flushed to 0 where its product with x is still a normal float. It is
# therefore taken at a size that is less by the shift, a subtraction that is exact.
_FAR, _SHIFT = 64.0, 32.0


def silu(x: ArrayLike) -> Array:
    """`x * sigmoid(x)`, also known as swish. 0 at `-inf`, and `+inf` at `+inf`.

    Returns:
        An array like `x`.

    Examples:
        >>> print(jaxact.silu(jnp.array([-jnp.inf, -1.0, 0.0, 2.0])))
        [-0.    -0.269  0.     1.762]
    """
    return _compiled_silu(as_jit_argument(x))


def _tail(x: Array, for_backward: bool) -> tuple[Array, Array, Array]:
    """`x` made finite, and `exp(-|x|)` as a product, of which the second factor goes in last."""
    bounded, is_far = jnp.clip(x, VANISHING_GAP, -VANISHING_GAP), jnp.abs(x) > _FAR
    e = exp_of_nonpositive(jnp.where(is_far, _SHIFT, 0.0) - jnp.abs(bounded), for_backward)
    return bounded, e, jnp.where(is_far, math.exp(-_SHIFT), jnp.ones_like(x))


def _value(x: Array) -> Array:
    bounded, e, factor = _tail(x, for_backward=False)
    return jnp.where(x >= 0.0, x, (bounded * e) * factor) / (1.0 + e * factor)


def _slope_value(x: Array) -> Array:
    """`sigmoid(x) * (1 + x * sigmoid(-x))`."""
    bounded, e, factor = _tail(x, for_backward=True)
    odds = e * factor
    left = (((1.0 + bounded) + odds) * e) * factor
    return jnp.where(x >= 0.0, 1.0 + (1.0 + bounded) * odds, left) / (1.0 + odds * (2.0 + odds))


def _curvature(x: Array) -> Array:
    x = jnp.clip(x, VANISHING_GAP, -VANISHING_GAP)
    return sigmoid_slope(x) * (2.0 - x * jnp.tanh(0.5 * x))


_silu = with_slope(_value, with_slope(_slope_value, _curvature), in_one_loop)
_compiled_silu = compiled_elementwise("silu", _silu, jax.nn.silu)
