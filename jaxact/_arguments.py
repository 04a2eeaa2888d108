"""From arguments as users pass them to operands of one rank, with clear errors on the way."""

import dataclasses
import numbers
import operator
from collections.abc import Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxact._options import as_option
from jaxact._settings import Request, resolve
from jaxact_kernels.maths.program import Tile, widen, working_dtype

Axis = int | Sequence[int] | None
AxisName = Hashable | None
Options = Mapping[str, ArrayLike]


@dataclasses.dataclass(frozen=True)
class Call:
    """The static side of a call to a row function."""

    name: str
    axes: tuple[int, ...]  # counted from the end, so that vmap leaves them as they are
    request: Request
    axis_name: tuple[Hashable, ...]


ELEMENTWISE = Call("elementwise", (), Request("xla", strict=True), ())


def new_call(name: str, axis: Axis, rank: int, implementation: str, axis_name: AxisName) -> Call:
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,) * (axis_name is not None)
    for mapped in names:
        try:
            jax.lax.axis_size(mapped)
        except NameError:
            raise ValueError(
                f"`axis_name` must name an axis of an enclosing shard_map or pmap; got {mapped!r}. "
                "Under plain jit leave it out: sharded classes are handled for you."
            ) from None
    return Call(name, _class_axes(axis, rank), resolve(implementation), names)


def static(axis: Axis) -> Axis:
    """`axis` in a form that jit can hash."""
    if type(axis) is int or axis is None:
        return axis
    try:
        return tuple(map(operator.index, axis if jnp.iterable(axis) else [axis]))
    except TypeError:
        raise TypeError(
            f"`axis` must be a static int, a sequence of them, or None; got {axis!r}."
        ) from None


def _class_axes(axis: Axis, rank: int) -> tuple[int, ...]:
    axes = range(rank) if axis is None else [axis] if isinstance(axis, int) else axis
    if not all(-rank <= each < rank for each in axes):
        raise ValueError(f"`axis` {axis} is out of range for an input with {rank} dimensions.")
    from_end = tuple(each % rank - rank for each in axes)
    if len(set(from_end)) < len(from_end):
        raise ValueError(f"`axis` must not name a dimension twice; got {axis}.")
    return from_end


def as_array(name: str, value: ArrayLike) -> Array:
    if not isinstance(value, Array | np.ndarray | np.generic | numbers.Number | list | tuple):
        raise TypeError(f"`{name}` must be an array or a number; got {type(value).__name__}.")
    return jnp.asarray(value)


def is_complex(*values: ArrayLike | None) -> bool:
    return any(map(jnp.iscomplexobj, jax.tree.leaves(values)))


def as_floats(name: str, value: ArrayLike) -> Array:
    """Floats as they are; integers and bools converted."""
    array = as_array(name, value)
    if is_complex(array):
        raise TypeError(f"`{name}` must be real; got {array.dtype}.")
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    return array if is_float else array.astype(working_float(array))


def working_float(*arrays: Array) -> jnp.dtype:
    """float64 if a 64-bit array (not a Python scalar beside an array) is given, else float32."""
    typed = [array for array in arrays if not array.weak_type] or arrays
    return jnp.dtype("float64" if any(array.dtype.itemsize > 4 for array in typed) else "float32")


def float_result(*arrays: Array) -> jnp.dtype:
    """The dtype of an activation of these arrays, as in `jax.nn`."""
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*arrays)
    return dtype if jnp.issubdtype(dtype, jnp.floating) else working_float(*arrays)


def same_precision(*arrays: Array) -> list[Array]:
    """Floats that share a working dtype. Narrow ones stay narrow in memory where they can."""
    dtype = working_float(*arrays)
    return [
        array if working_dtype(array.dtype) == dtype else array.astype(dtype) for array in arrays
    ]


def as_mask(where: ArrayLike | None) -> Tile:
    """The "where" operand, if there is one."""
    if where is None:
        return {}
    mask = as_array("where", where)
    if jnp.issubdtype(mask.dtype, jnp.inexact):
        raise TypeError(
            f"`where` must be boolean; got {mask.dtype}. Pass `mask != 0` for a mask of ones and "
            "zeros, or `mask == 0` for an additive one."
        )
    return {"where": mask.astype(bool)}


def broadcast_shape(arrays: Mapping[str, Array], remedy: str = "") -> tuple[int, ...]:
    """The common shape of arguments, which are keyed by the names that the user knows."""
    try:
        return jnp.broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError:
        shapes = ", ".join(f"`{name}` {array.shape}" for name, array in arrays.items())
        raise ValueError(
            f"These shapes must broadcast together: {shapes}. {remedy}".strip()
        ) from None


def with_rank(array: Array, rank: int) -> Array:
    return jax.lax.expand_dims(array, range(rank - array.ndim))


def filled(x: Array, shape: tuple[int, ...]) -> Array:
    """Logits of the full `shape`. Copies are widened, so that their gradients add up exactly."""
    x = with_rank(x, len(shape))
    return x if x.shape == shape else jnp.broadcast_to(widen(x), shape)


def row_shape(shape: Sequence[int], call: Call) -> tuple[int, ...]:
    """`shape` with one value per row."""
    return tuple(1 if axis in call.axes else shape[axis] for axis in range(-len(shape), 0))


def per_row(name: str, value: Array, shape: tuple[int, ...], call: Call) -> Array:
    """`value`, which has one entry per row or fewer, with class axes of size 1."""
    rank, rows = len(shape), row_shape(shape, call)
    expanded = value
    if value.ndim <= rank - len(call.axes):
        expanded = jnp.expand_dims(with_rank(value, rank - len(call.axes)), call.axes)
    if expanded.ndim != rank or any(
        n not in (1, m) for n, m in zip(expanded.shape, rows, strict=True)
    ):
        expected = tuple(shape[axis] for axis in range(-rank, 0) if axis not in call.axes)
        raise ValueError(
            f"`{name}` must be a scalar or have one value per row, shape {expected}; "
            f"got shape {value.shape}."
        )
    return expanded


def row_options(options: Options, shape: tuple[int, ...], dtype: jnp.dtype, call: Call) -> Tile:
    """Per-row operands, under the names that the tile maths uses."""
    tile = {
        name: per_row(name, as_option(name, value, working_dtype(dtype)), shape, call)
        for name, value in options.items()
    }
    if "temperature" in tile:
        tile["scale"] = 1.0 / tile.pop("temperature")
    if "soft_cap" in tile:
        tile["cap"] = tile.pop("soft_cap")
    return tile


def row_operands(
    name: str,
    arrays: Mapping[str, tuple[str, Array]],
    where: ArrayLike | None,
    options: Options,
    axis: Axis,
    implementation: str,
    axis_name: AxisName,
) -> tuple[Call, Tile]:
    """The call and its operands. `arrays` maps each operand to its argument's name and value."""
    mask = as_mask(where)
    shape = broadcast_shape(dict(arrays.values()) | mask)
    call = new_call(name, axis, len(shape), implementation, axis_name)
    floats = same_precision(*(array for _, array in arrays.values()))
    operands = dict(zip(arrays, floats, strict=True)) | mask
    operands = {key: with_rank(value, len(shape)) for key, value in operands.items()}
    operands["x"] = filled(operands["x"], shape)
    return call, operands | row_options(options, shape, operands["x"].dtype, call)
