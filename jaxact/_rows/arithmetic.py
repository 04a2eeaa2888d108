"""Steps that keep infinities out of values and derivatives."""

import jax
import jax.numpy as jnp
from jax import Array


def constant_where(condition: Array, value: Array) -> Array:
    """`value`, with no derivative where `condition` holds."""
    return jnp.where(condition, jax.lax.stop_gradient(value), value)


def apply_weight(weight: Array | None, value: Array) -> Array:
    """`weight * value`, where a zero weight on an infinite value gives zero. None is 1."""
    if weight is None:
        return value
    infinite = jnp.isinf(value)
    return constant_where(infinite, weight) * jnp.where(infinite & (weight == 0.0), 0.0, value)
