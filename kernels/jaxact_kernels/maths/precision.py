"""The dtype that the maths works in, and the ways into it and out of it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

KERNEL_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


def working_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The dtype to compute in: float32 for every narrower float."""
    return jnp.dtype(dtype if jnp.dtype(dtype).itemsize > 4 else jnp.float32)


def emitted_dtype(given: DTypeLike, wanted: DTypeLike) -> jnp.dtype:
    """The dtype in which to write a result: the wanted one, if a kernel can round to that."""
    is_direct = wanted == given or (wanted in KERNEL_DTYPES and working_dtype(given) == jnp.float32)
    return jnp.dtype(wanted) if is_direct else working_dtype(given)


def widen(x: Array) -> Array:
    """Floats in their working dtype, anything else unchanged."""
    return x.astype(working_dtype(x.dtype)) if jnp.issubdtype(x.dtype, jnp.floating) else x


def widen_as_rounded(x: Array) -> Array:
    """`widen` for XLA, which may skip the caller's rounding to 16 bits for just some readers.

    One pass would then see logits that differ from those whose maximum another pass took. XLA
    allows itself this excess precision in every supported version (JAX 0.10.2 to 0.12.2).
    """
    wide = widen(x)
    if wide.dtype == x.dtype:
        return wide
    return jax.lax.reduce_precision(wide, 8, jnp.finfo(x.dtype).nmant)


def narrow(x: Array, dtype: DTypeLike) -> Array:
    """`x` rounded to `dtype`, saturating if that is a float with no infinity."""
    if jnp.issubdtype(dtype, jnp.floating) and not np.isinf(np.array(np.inf).astype(dtype)):
        x = jnp.clip(x, float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max))
    return x.astype(dtype)


def lowest(x: Array) -> float:
    """The least finite value. As the maximum of an empty row it keeps `-inf - max` from NaN."""
    return float(jnp.finfo(x.dtype).min)


def at_least(x: Array, floor: float) -> Array:
    """`jnp.maximum`, but with the whole derivative at the floor, where masked logits often lie."""
    return jnp.where(x < floor, floor, x)
