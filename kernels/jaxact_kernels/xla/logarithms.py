"""Logarithms by the project's series where those are better than XLA's own.

A TPU's own are up to 4034 ULP off. A CPU's `log1p` takes 5 times as long (JAX 0.10.2 to 0.12.2).
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jaxact_kernels.maths import series
from jaxact_kernels.xla.by_platform import elementwise_primitive, is_large, lowering_of
from jaxact_kernels.xla.inside_pallas import plain_inside_pallas

Elementwise = Callable[[Array], Array]


def _logarithm(
    name: str, own: Elementwise, offset: float, cpu: Elementwise, gpu: Elementwise
) -> Elementwise:
    """`log(offset + x)`, by our `own` series on a TPU."""
    primitive = elementwise_primitive(name, gpu, tpu=lowering_of(own), cpu=lowering_of(cpu))
    ad.defjvp(primitive, lambda tangent, x: tangent / (offset + x))
    return functools.partial(plain_inside_pallas, primitive.bind, own)


def _if_large(own: Elementwise) -> Elementwise:
    return lambda x: own(x) if is_large(x) else jnp.log1p(x)


log = _logarithm("jaxact_log", series.log, 0.0, cpu=jnp.log, gpu=jnp.log)
log1p = _logarithm("jaxact_log1p", series.log1p, 1.0, cpu=_if_large(series.log1p), gpu=jnp.log1p)
# For arguments from 0 to 1, where the series is short enough to pay on a GPU too.
log1p_of_fraction = _logarithm(
    "jaxact_log1p_of_fraction",
    series.log1p_small,
    1.0,
    cpu=_if_large(series.log1p_small),
    gpu=series.log1p_small,
)
