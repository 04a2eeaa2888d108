"""Arrays as users pass them: their conversion, their dtypes and their shapes."""

import functools
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxact_kernels.maths.precision import working_dtype


def as_jit_argument(value: Any) -> Any:
    """`value` as one argument: jit would take a list apart, and refuse an array-like object."""
    return jnp.asarray(value) if _needs_conversion(value.__class__) else value


@functools.cache  # this runs in every eager call
def _needs_conversion(kind: type) -> bool:
    is_array = issubclass(kind, Array | jax.core.Tracer)
    return kind in (list, tuple) or (hasattr(kind, "__jax_array__") and not is_array)


def as_array(name: str, value: ArrayLike) -> Array:
    if not isinstance(value, Array | np.ndarray | np.generic | numbers.Number):
        raise TypeError(f"`{name}` must be an array or a number; got {type(value).__name__}.")
    return jnp.asarray(value)


def is_complex(*values: ArrayLike | None) -> bool:
    return any(map(jnp.iscomplexobj, jax.tree.leaves(values)))


def as_floats(name: str, value: ArrayLike, beside: Array | None = None) -> Array:
    """Floats as they are. Integers and bools convert, to the precision `beside` them if given."""
    array = as_array(name, value)
    if is_complex(array):
        raise TypeError(f"`{name}` must be real; got {array.dtype}.")
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array
    return array.astype(working_float(array if beside is None else beside))


def working_float(*arrays: Array) -> jnp.dtype:
    """float64 if a 64-bit array (not a Python scalar beside an array) is given, else float32."""
    typed = [array for array in arrays if not array.weak_type] or arrays
    return jnp.dtype("float64" if any(array.dtype.itemsize > 4 for array in typed) else "float32")


def float_result(*arrays: Array) -> jnp.dtype:
    """The dtype of an activation of these arrays, as in `jax.nn`."""
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*arrays)
    return dtype if jnp.issubdtype(dtype, jnp.floating) else working_float(*arrays)


def with_result_dtype(x: Array, dtype: DTypeLike | None) -> tuple[Array, jnp.dtype]:
    """`x`, widened if the caller asks for a result that its working dtype cannot hold; and that."""
    if dtype is None:
        return x, x.dtype
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"`dtype` must be a floating dtype; got {jnp.dtype(dtype)}.")
    dtype = jnp.zeros((), dtype).dtype  # which warns of float64 without x64, as JAX does
    return x.astype(dtype) if dtype.itemsize > working_dtype(x.dtype).itemsize else x, dtype


def same_precision(*arrays: Array) -> list[Array]:
    """Floats that share a working dtype. Narrow ones stay narrow in memory where they can."""
    dtype = working_float(*arrays)
    return [
        array if working_dtype(array.dtype) == dtype else array.astype(dtype) for array in arrays
    ]


def as_int32(array: Array) -> Array:
    """An index that is too large for int32 stays too large for any row."""
    if array.dtype.itemsize >= 4 and array.dtype != jnp.int32:
        limits = jnp.iinfo(jnp.int32)
        array = jnp.clip(array, max(limits.min, jnp.iinfo(array.dtype).min), limits.max)
    return array.astype(jnp.int32)


def as_mask(where: ArrayLike | None) -> Array | None:
    if where is None:
        return None
    mask = as_array("where", where)
    if jnp.issubdtype(mask.dtype, jnp.inexact):
        raise TypeError(
            f"`where` must be boolean; got {mask.dtype}. Pass `mask != 0` for a mask of ones and "
            "zeros, or `mask == 0` for an additive one."
        )
    return mask.astype(bool)


def broadcast_shape(arrays: Mapping[str, Array | None], remedy: str = "") -> tuple[int, ...]:
    """The common shape of arguments, which are keyed by the names that the user knows."""
    shapes = {name: array.shape for name, array in arrays.items() if array is not None}
    try:
        return jnp.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"`{name}` {shape}" for name, shape in shapes.items())
        message = f"These shapes must broadcast together: {listed}. {remedy}"
        raise ValueError(message.strip()) from None


def with_rank(arrays: Any, rank: int) -> Any:
    """Each array of a pytree, with leading axes of size 1 added up to `rank`."""
    return jax.tree.map(lambda array: jax.lax.expand_dims(array, range(rank - array.ndim)), arrays)
