"""The static arguments of a call, and the jit boundary that every public function crosses."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.typing import DTypeLike

from jaxact._arguments.arrays import as_jit_argument
from jaxact._dispatch.call import Call, RowFunction
from jaxact._dispatch.settings import resolve

Axis = int | Sequence[int] | None
AxisName = Hashable | None
Body = TypeVar("Body", bound=Callable[..., Any])


class Settings(NamedTuple):
    """A call's static arguments, in a form that jit can hash."""

    axis: int | tuple[int, ...] | None
    implementation: str
    axis_name: AxisName
    is_eager: bool
    dtype: DTypeLike | None  # of the result, if the caller chose one

    def call(self, function: RowFunction, rank: int) -> Call:
        """The checked call, for logits of this rank."""
        request = resolve(self.implementation, self.is_eager)
        return Call(function, _class_axes(self.axis, rank), request, _axis_names(self.axis_name))


def settings_for(
    logits: Any,
    axis: Axis,
    implementation: str,
    axis_name: AxisName,
    dtype: DTypeLike | None = None,
) -> Settings:
    """Call this outside jit, where it still shows whether the logits are being traced."""
    if type(axis) is not int and axis is not None:
        axis = _static_axes(axis)
    # `Settings(...)` would take a tenth of a small eager call's time.
    is_eager = not isinstance(logits, Tracer)
    return tuple.__new__(Settings, (axis, implementation, axis_name, is_eager, dtype))


def compiled(name: str) -> Callable[[Body], Body]:
    """`jax.jit` for a body that takes one static argument, and then arrays as users pass them.

    Jaxprs and profiles show `name`, which is that of the public function.
    """

    def decorate(body: Body) -> Body:
        @functools.wraps(body)
        def named(static: Any, *arrays: Any) -> Any:
            # Under `jax.disable_jit`, the checker would stop at a NaN that a select then discards.
            with jax.debug_nans(False):
                return body(static, *arrays)

        named.__name__ = named.__qualname__ = name
        jitted = jax.jit(named, static_argnums=0)
        return cast(Body, lambda static, *arrays: jitted(static, *map(as_jit_argument, arrays)))

    return decorate


def _static_axes(axis: Any) -> tuple[int, ...]:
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


def _axis_names(axis_name: AxisName) -> tuple[Hashable, ...]:
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,) * (axis_name is not None)
    for name in names:
        try:
            jax.lax.axis_size(name)
        except NameError:
            raise ValueError(
                f"`axis_name` must name an axis of an enclosing shard_map or pmap; got {name!r}. "
                "Under plain jit leave it out: sharded classes are handled for you."
            ) from None
    return names
