"""Complex inputs, which `jax.nn` serves: they have no maximum for the tile maths to work from."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments import Axis, AxisName, Options, new_call, row_options


def check_complex_call(name: str, implementation: str, axis_name: AxisName) -> None:
    if implementation not in ("auto", "xla") or axis_name is not None:
        raise ValueError(
            f"{name} takes complex input only through XLA and without `axis_name`; got "
            f"implementation={implementation!r} and axis_name={axis_name!r}."
        )


def complex_softmax(
    name: str,
    x: ArrayLike,
    axis: Axis,
    where: ArrayLike | None,
    options: Options,
    implementation: str,
    axis_name: AxisName,
) -> Array:
    check_complex_call(name, implementation, axis_name)
    x = jnp.asarray(x)
    call = new_call(name, axis, x.ndim, implementation, None)
    for scale in row_options(options, x.shape, x.real.dtype, call).values():
        x = x * scale.astype(x.dtype)
    return getattr(jax.nn, name)(x, call.axes, where)
