"""Numeric options. They are traced, so that a new value compiles nothing."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike


class Default(float):
    """An option that the caller left alone, which therefore costs nothing."""


ZERO, ONE, TWO = Default(0.0), Default(1.0), Default(2.0)

_POSITIVE = ("positive and finite", lambda value: (value > 0) & (value < math.inf))
_FRACTION = ("between 0 and 1", lambda value: (value >= 0) & (value <= 1))
_NOT_NEGATIVE = ("at least 0 and finite", lambda value: (value >= 0) & (value < math.inf))
_RANGES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "temperature": _POSITIVE,
    "soft_cap": _POSITIVE,
    "label_smoothing": _FRACTION,
    "alpha": _FRACTION,
    "z_loss": _NOT_NEGATIVE,
    "gamma": _NOT_NEGATIVE,
}


def given(**options: ArrayLike | None) -> dict[str, ArrayLike]:
    """The options that the caller set. Call it outside jit, where their values can be checked."""
    chosen = {}
    for name, value in options.items():
        if value is not None and type(value) is not Default:
            if name in _RANGES:
                _check_range(name, value)
            chosen[name] = value
    return chosen


def _check_range(name: str, value: ArrayLike) -> None:
    expected, holds = _RANGES[name]
    if isinstance(value, int | float):
        in_range = holds(value)
    elif isinstance(value, jax.core.Tracer) or not getattr(value, "is_fully_addressable", True):
        return
    elif jnp.issubdtype(np.asarray(value).dtype, np.number):
        in_range = holds(np.asarray(value)).all()
    else:
        in_range = False
    if not in_range:
        raise ValueError(f"`{name}` must be {expected}; got {value!r}.")


def as_option(name: str, value: ArrayLike, dtype: DTypeLike) -> Array:
    """The option in `dtype`. A traced value cannot raise, so out of range it becomes NaN."""
    array = jnp.asarray(value).astype(dtype)
    return jnp.where(_RANGES[name][1](array), array, jnp.nan) if name in _RANGES else array
