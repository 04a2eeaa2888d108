"""Logarithms that are accurate on a TPU too, where the chip's own are up to 4034 ULP off."""

import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jaxact_kernels.maths import series
from jaxact_kernels.xla.by_platform import elementwise_primitive, lowering_of
from jaxact_kernels.xla.inside_pallas import plain_inside_pallas


def log(x: Array) -> Array:
    return plain_inside_pallas(_log_p.bind, series.log, x)


def log1p(x: Array) -> Array:
    return plain_inside_pallas(_log1p_p.bind, series.log1p, x)


_log_p = elementwise_primitive("jaxact_log", jnp.log, tpu=lowering_of(series.log))
_log1p_p = elementwise_primitive("jaxact_log1p", jnp.log1p, tpu=lowering_of(series.log1p))
ad.defjvp(_log_p, lambda tangent, x: tangent / x)
ad.defjvp(_log1p_p, lambda tangent, x: tangent / (1.0 + x))
