"""The chip's own float32 functions: their errors, and the cost of its most accurate exponential."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxact_benchmarks import report
from jaxact_benchmarks.cases import Case
from jaxact_benchmarks.comparison import Comparison
from jaxact_benchmarks.truth import Values, ulp_error

Unary = Callable[[Array], Array]
_SAMPLES = 2**18
_CHAIN = 16
highest_exp = functools.partial(lax.exp, accuracy=lax.AccuracyMode.HIGHEST)


class Elementary(NamedTuple):
    on_chip: Unary
    on_host: Callable[[Values], Values]
    arguments: Callable[[int], Values]


_exponents = functools.partial(np.linspace, -80, 0)
_positives = functools.partial(np.geomspace, 2**-20, 2**20)
ELEMENTARY = {
    "exp": Elementary(lax.exp, np.exp, _exponents),
    "exp, HIGHEST": Elementary(highest_exp, np.exp, _exponents),
    "log": Elementary(lax.log, np.log, _positives),
    "log1p": Elementary(lax.log1p, np.log1p, _positives),
    "tanh": Elementary(lax.tanh, np.tanh, functools.partial(np.linspace, -10, 10)),
    "reciprocal": Elementary(lax.reciprocal, np.reciprocal, _positives),
}


def accuracy(name: str) -> report.Record:
    function = ELEMENTARY[name]
    x = function.arguments(_SAMPLES).astype(np.float32)
    errors = ulp_error(jax.jit(function.on_chip)(x), function.on_host(x.astype(np.float64)))
    return {"worst": float(errors.max()), "mean": float(errors.mean())}


def _logsumexp(exp: Unary, x: Array) -> Array:
    wide = x.astype(jnp.float32)
    top = wide.max(-1)
    return top + jnp.log(exp(wide - top[:, None]).sum(-1))


def _softmax(exp: Unary, x: Array) -> Array:
    wide = x.astype(jnp.float32)
    terms = exp(wide - wide.max(-1, keepdims=True))
    return (terms / terms.sum(-1, keepdims=True)).astype(x.dtype)


def _chain(exp: Unary, x: Array) -> Array:
    """So many exponentials for each byte that memory cannot hide their cost."""
    wide = jnp.abs(x.astype(jnp.float32))
    for _ in range(_CHAIN):
        wide = exp(-wide)
    return wide.astype(x.dtype)


def exp_costs(shape: tuple[int, int]) -> dict[str, Comparison]:
    """Plain JAX on bfloat16 logits, with the highest accuracy and with the default as the peer."""

    @jax.jit
    def logits() -> Array:
        return Case("softmax", shape, "bfloat16", "forward").inputs().x

    def both(use: Callable[[Unary, Array], Array]) -> Comparison:
        exps: dict[str, Unary] = {"highest": highest_exp, "peer": lax.exp}
        return Comparison(logits, {n: functools.partial(use, exp) for n, exp in exps.items()}, 1e-2)

    uses = {"softmax": _softmax, "logsumexp": _logsumexp, f"{_CHAIN} in a chain": _chain}
    return {name: both(use) for name, use in uses.items()}
