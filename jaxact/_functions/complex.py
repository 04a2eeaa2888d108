"""Complex inputs, which `jax.nn` serves: they have no maximum for the tile maths to work from."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments.arrays import as_mask
from jaxact._arguments.calls import Settings
from jaxact._arguments.logits import rows_of
from jaxact._dispatch.call import RowFunction


def check_complex_call(function: RowFunction, settings: Settings) -> None:
    if settings.dtype is not None:
        raise TypeError(f"{function.name} takes `dtype` only with real input; cast the result.")
    if settings.implementation not in ("auto", "xla") or settings.axis_name is not None:
        raise ValueError(
            f"{function.name} takes complex input only through XLA and without `axis_name`; got "
            f"implementation={settings.implementation!r} and axis_name={settings.axis_name!r}."
        )


def complex_softmax(
    peer: Callable[..., Array],
    function: RowFunction,
    settings: Settings,
    x: ArrayLike,
    where: ArrayLike | None,
    temperature: ArrayLike | None,
) -> Array:
    check_complex_call(function, settings)
    x = jnp.asarray(x)
    rows = rows_of(function._replace(may_be_greedy=False), settings, {"x": x.real})
    if (inverse_temperature := rows.inverse_temperature(temperature)) is not None:
        x = x * inverse_temperature.astype(x.dtype)
    return peer(x, rows.call.axes, as_mask(where))
