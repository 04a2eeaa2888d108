"""Logits, their mask and their options, as operands of one rank."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxact._arguments.arrays import as_floats, as_mask, broadcast_shape, with_rank
from jaxact._arguments.calls import Settings
from jaxact._arguments.options import SOFT_CAP, TEMPERATURE, TEMPERATURE_OR_ZERO, Option
from jaxact._dispatch.call import Call, RowFunction
from jaxact._rows.records import Logits
from jaxact_kernels.maths.logits import is_greedy
from jaxact_kernels.maths.precision import widen, working_dtype


class Rows(NamedTuple):
    """The shape that a call's arguments broadcast to, against which each one is laid."""

    call: Call
    shape: tuple[int, ...]
    dtype: DTypeLike  # of the logits

    def per_row(self, name: str, value: Array) -> Array:
        """`value`, which has one entry per row or fewer, with class axes of size 1."""
        rank, axes, rows = len(self.shape), self.call.axes, self.call.row_shape(self.shape)
        expanded = value
        if value.ndim <= rank - len(axes):
            expanded = jnp.expand_dims(with_rank(value, rank - len(axes)), axes)
        fits = (own in (1, size) for own, size in zip(expanded.shape, rows, strict=True))
        if expanded.ndim != rank or not all(fits):
            expected = tuple(self.shape[axis] for axis in range(-rank, 0) if axis not in axes)
            raise ValueError(
                f"`{name}` must be a scalar or have one value per row, shape {expected}; "
                f"got shape {value.shape}."
            )
        return expanded

    def per_class(self, name: str, value: Array | None) -> Array | None:
        """`value`, which has one entry per class, laid along the class axes."""
        if value is None:
            return None
        sizes = tuple(self.shape[axis] for axis in self.call.axes)
        if value.shape not in (sizes, (math.prod(sizes),)):
            raise ValueError(
                f"`{name}` must have one value per class, shape {sizes}; got shape {value.shape}."
                + " With `axis_name`, shard it like the classes." * bool(self.call.axis_name)
            )
        laid = with_rank(value.reshape(sizes), len(self.shape))
        return jnp.moveaxis(laid, range(-len(sizes), 0), self.call.axes)

    def row_option(self, option: Option, value: ArrayLike | None) -> Array | None:
        array = option.as_array(value, working_dtype(self.dtype))
        return None if array is None else self.per_row(option.name, array)

    def inverse_temperature(self, temperature: ArrayLike | None) -> Array | None:
        may_be_greedy = self.call.function.may_be_greedy
        array = self.row_option(TEMPERATURE_OR_ZERO if may_be_greedy else TEMPERATURE, temperature)
        if array is None or not may_be_greedy:
            return None if array is None else _reciprocal(array)
        limits = jnp.finfo(array.dtype)
        greedy = array < limits.tiny
        return jnp.where(greedy, limits.max, _reciprocal(jnp.where(greedy, 1.0, array)))

    def logits(
        self,
        x: Array,
        where: Array | None,
        temperature: ArrayLike | None = None,
        soft_cap: ArrayLike | None = None,
    ) -> Logits:
        """The logits, broadcast only as far as makes their rows differ, and along the classes."""
        x, where = with_rank((x, where), len(self.shape))
        inverse, cap = self.inverse_temperature(temperature), self.row_option(SOFT_CAP, soft_cap)
        if self.call.function.may_be_greedy and inverse is not None and cap is not None:
            # A cap keeps the order of the logits, but rounding would tie those that it flattens.
            cap = jnp.where(is_greedy(inverse), jnp.finfo(cap.dtype).max, cap)
        options = inverse, cap
        classes = [n if axis in self.call.axes else 1 for axis, n in enumerate(self.shape, -x.ndim)]
        shapes = [each.shape for each in jax.tree.leaves((x, where, options))]
        if x.shape != self.shape:
            # Widened, so that the gradients of its copies add up before they are rounded.
            x = jnp.broadcast_to(widen(x), jnp.broadcast_shapes(tuple(classes), *shapes))
        return Logits(x, where, *options)


def rows_of(
    function: RowFunction, settings: Settings, arrays: Mapping[str, Array | None], remedy: str = ""
) -> Rows:
    """The rows of these arguments, keyed by the names that the user knows. Logits come first."""
    shape = broadcast_shape(arrays, remedy)
    return Rows(
        settings.call(function, len(shape)), shape, jax.tree.leaves([*arrays.values()])[0].dtype
    )


def as_logits(
    function: RowFunction,
    settings: Settings,
    name: str,
    x: ArrayLike,
    where: ArrayLike | None,
    temperature: ArrayLike | None = None,
    soft_cap: ArrayLike | None = None,
) -> tuple[Call, Logits]:
    """The call and operands of a function of one set of logits, which the user knows as `name`."""
    x, where = as_floats(name, x), as_mask(where)
    rows = rows_of(function, settings, {name: x, "where": where})
    return rows.call, rows.logits(x, where, temperature, soft_cap)


@jax.custom_jvp
def _reciprocal(temperature: Array) -> Array:
    # The reciprocal of the largest floats would be flushed to 0, and 0 times -inf is NaN.
    return jnp.maximum(1.0 / temperature, jnp.finfo(temperature.dtype).tiny)


# In two steps, because the square may overflow where the derivative is 0.
_reciprocal.defjvps(lambda tangent, inverse, _: -(tangent * inverse) * inverse)
