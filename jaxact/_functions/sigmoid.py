"""The sigmoid family. These stay plain XLA, so that they fuse with their neighbours."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments.arrays import as_floats, as_jit_argument, is_complex
from jaxact._dispatch.call import Call, RowFunction
from jaxact._dispatch.settings import Request
from jaxact._rows.derivatives import Backward, differentiable
from jaxact._rows.sharding import on_shards
from jaxact_kernels.maths.precision import narrow, widen
from jaxact_kernels.maths.series import exp_remainder, log1p_small, twice_atanh
from jaxact_kernels.xla.cpu_elementwise import exp_of_nonpositive, in_one_loop, log1p_of_fraction

Elementwise = Callable[[Array], Array]
ELEMENTWISE = Call(RowFunction("elementwise"), (), Request("xla", is_strict=True), ())


def _with_slope(
    value: Elementwise, slope: Elementwise, end: Elementwise = lambda x: x
) -> Elementwise:
    """`value` with the derivative `slope`, both computed in the working dtype and rounded once.

    Both passes finish with `end`, which a function that is itself a slope does without.
    """

    def forward(_: None, x: Array) -> Array:
        return end(narrow(value(widen(x)), x.dtype))

    def backward(_: None, step: Backward[Array, Array]) -> Array:
        x = step.operands
        return end((widen(step.cotangents) * slope(widen(x))).astype(x.dtype))

    return functools.partial(differentiable(forward, backward), None)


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
    return jnp.where(central, twice_atanh(2.0 * p - 1.0), jnp.log(p / (1.0 - p)))


def _one_minus_exp(x: Array, e: Array) -> Array:
    """`1 - e`, for `e = exp(-x)` and `x >= 0`."""
    return jnp.where(x < 0.5, x - exp_remainder(-x), 1.0 - e)


def _log1mexp_value(x: Array) -> Array:
    e = exp_of_nonpositive(-jnp.abs(x))
    value = jnp.where(x < math.log(2), jnp.log(_one_minus_exp(jnp.abs(x), e)), log1p_small(-e))
    return jnp.where(x < 0.0, jnp.nan, value)


def _log1mexp_slope_value(x: Array) -> Array:
    """`1 / (exp(x) - 1)`."""
    e = exp_of_nonpositive(-jnp.abs(x), for_backward=True)
    return jnp.where(jnp.signbit(x), -1.0, e) / _one_minus_exp(jnp.abs(x), e)


_sigmoid_slope: Elementwise = _with_slope(
    _sigmoid_slope_value, lambda x: -_sigmoid_slope(x) * jnp.tanh(0.5 * x)
)
_sigmoid = _with_slope(_sigmoid_value, _sigmoid_slope, in_one_loop)
_softplus_slope = _with_slope(functools.partial(_sigmoid_value, for_backward=True), _sigmoid_slope)
exact_softplus = _with_slope(_softplus_value, _softplus_slope, in_one_loop)
_log_sigmoid = _with_slope(
    lambda x: -_softplus_value(-x), lambda x: _softplus_slope(-x), in_one_loop
)
_logit = _with_slope(_logit_value, lambda p: 1.0 / (p * (1.0 - p)), in_one_loop)
_log1mexp_slope: Elementwise = _with_slope(
    _log1mexp_slope_value,
    lambda x: -_log1mexp_slope(x) * (1.0 + _log1mexp_slope(x)),
)
_log1mexp = _with_slope(_log1mexp_value, _log1mexp_slope, in_one_loop)


def _compiled(
    name: str, real: Elementwise, peer: Callable[..., Array] | None
) -> Callable[[ArrayLike], Array]:
    """`real` under jit. Complex input goes to the `peer`."""

    def body(x: ArrayLike) -> Array:
        if peer and is_complex(x):
            return peer(x)
        return on_shards(lambda _, x: real(x), ELEMENTWISE, as_floats("x", x))

    body.__name__ = name
    return jax.jit(body)


_compiled_sigmoid = _compiled("sigmoid", _sigmoid, jax.nn.sigmoid)
_compiled_softplus = _compiled("softplus", exact_softplus, jax.nn.softplus)
_compiled_log_sigmoid = _compiled("log_sigmoid", _log_sigmoid, jax.nn.log_sigmoid)
_compiled_logit = _compiled("logit", _logit, None)
_compiled_log1mexp = _compiled("log1mexp", _log1mexp, jax.nn.log1mexp)


def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`: a probability from its log-odds. 0 and 1 at `-inf` and `+inf`.

    The derivatives keep their digits in both tails, where the value has rounded to 1.

    >>> print(jaxact.sigmoid(jnp.array([-0.5, 1.2, -0.1, 2.4])))
    [0.378 0.769 0.475 0.917]
    >>> print(f"{jax.grad(jaxact.sigmoid)(17.0):.4e}")
    4.1399e-08
    """
    return _compiled_sigmoid(as_jit_argument(x))


def softplus(x: ArrayLike) -> Array:
    """`log(1 + exp(x))`, without overflow. 0 at `-inf`, and `+inf` at `+inf`.

    >>> print(jaxact.softplus(jnp.array([-2.0, 0.0, 200.0])))
    [  0.127   0.693 200.   ]
    """
    return _compiled_softplus(as_jit_argument(x))


def log_sigmoid(x: ArrayLike) -> Array:
    """`log(sigmoid(x))`, which is `-softplus(-x)`. `-inf` at `-inf`, and 0 at `+inf`.

    >>> print(jaxact.log_sigmoid(jnp.array([-200.0, 0.0, 2.0])))
    [-200.      -0.693   -0.127]
    """
    return _compiled_log_sigmoid(as_jit_argument(x))


def logit(x: ArrayLike) -> Array:
    """`log(x / (1 - x))`, the inverse of `sigmoid`. Infinite at 0 and 1, and NaN beyond them.

    >>> print(jaxact.logit(jnp.array([0.0, 0.5, 0.9])))
    [ -inf 0.    2.197]
    """
    return _compiled_logit(as_jit_argument(x))


def log1mexp(x: ArrayLike) -> Array:
    """`log(1 - exp(-x))`, accurate at both ends. `-inf` at 0, 0 at `+inf`, and NaN below 0.

    >>> print(jaxact.log1mexp(jnp.array([1e-10, 1.0])))
    [-23.026  -0.459]
    """
    return _compiled_log1mexp(as_jit_argument(x))
