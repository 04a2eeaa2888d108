"""Numeric options. They are traced, so that a new value compiles nothing."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxact._arguments.arrays import as_jit_argument


class Default(float):
    """An option that the caller left alone, which therefore costs nothing."""


ZERO, ONE, TWO = Default(0.0), Default(1.0), Default(2.0)


class Range(NamedTuple):
    description: str
    contains: Callable[[Any], Any]


_POSITIVE = Range("positive and finite", lambda value: (value > 0) & (value < math.inf))
_FRACTION = Range("between 0 and 1", lambda value: (value >= 0) & (value <= 1))
_SHARE = Range("above 0 and below 1", lambda value: (value > 0) & (value < 1))
_NOT_NEGATIVE = Range("at least 0 and finite", lambda value: (value >= 0) & (value < math.inf))
_FLOAT32 = np.finfo(np.float32)


class Option(NamedTuple):
    name: str
    allowed: Range | None = None

    def checked(self, value: ArrayLike | None) -> Any:
        """The value, or None if it is off. Call this outside jit, where it can still be read."""
        if value is None or type(value) is Default:
            return None
        value = as_jit_argument(value)
        is_traced = isinstance(value, jax.core.Tracer)
        if self.allowed and not is_traced and getattr(value, "is_fully_addressable", True):
            self._check(self.allowed, value)
        return value

    def required(self, value: ArrayLike) -> Any:
        """`checked`, for an option that cannot be off."""
        if value is None:
            raise TypeError(f"`{self.name}` must be a number or an array; got None.")
        return self.checked(value)

    def _check(self, allowed: Range, value: Any) -> None:
        # A Python number is compared as it is, since NumPy would double an eager call's time.
        is_plain = isinstance(value, int | float)
        if is_plain and 1e-30 < value < 1e30 and allowed.contains(value):
            return
        numbers = np.asarray(value)
        if not (jnp.issubdtype(numbers.dtype, np.number) and allowed.contains(numbers).all()):
            raise ValueError(f"`{self.name}` must be {allowed.description}; got {value!r}.")
        if not jax.config.read("jax_enable_x64"):
            wide = numbers.astype(np.float64)
            as_run = np.where(wide < _FLOAT32.tiny, 0, np.where(wide > _FLOAT32.max, np.inf, wide))
            if not allowed.contains(as_run).all():
                raise ValueError(
                    f"`{self.name}` must be {allowed.description} as a normal float32, which runs "
                    f"from {_FLOAT32.tiny:.2e} to {_FLOAT32.max:.1e}; got {value!r}."
                )

    def as_array(self, value: ArrayLike | None, dtype: DTypeLike) -> Array | None:
        """The option in `dtype`. A traced value cannot raise, so out of range it becomes NaN."""
        if value is None:
            return None
        array = jnp.asarray(value).astype(dtype)
        return jnp.where(self.allowed.contains(array), array, jnp.nan) if self.allowed else array


TEMPERATURE = Option("temperature", _POSITIVE)
TEMPERATURE_OR_ZERO = Option("temperature", _NOT_NEGATIVE)
SINK = Option("sink")
SOFT_CAP = Option("soft_cap", _POSITIVE)
LABEL_SMOOTHING = Option("label_smoothing", _FRACTION)
Z_LOSS = Option("z_loss", _NOT_NEGATIVE)
CLASS_WEIGHTS = Option("class_weights")
TOKEN_WEIGHTS = Option("token_weights")
POS_WEIGHT = Option("pos_weight")
BETA = Option("beta", _SHARE)
ALPHA = Option("alpha", _FRACTION)
GAMMA = Option("gamma", _NOT_NEGATIVE)


class SoftmaxOptions(NamedTuple):
    temperature: Any = None
    soft_cap: Any = None
    sink: Any = None


def softmax_options(x: Any, temperature: Any, soft_cap: Any, sink: Any) -> SoftmaxOptions | None:
    """The checked options, or None if all are off, which keeps a small eager call quick."""
    if temperature is ONE and soft_cap is None and sink is None:
        return None
    if not jnp.iscomplexobj(as_jit_argument(x)):
        checked = TEMPERATURE_OR_ZERO.checked(temperature), SOFT_CAP.checked(soft_cap)
        return SoftmaxOptions(*checked, SINK.checked(sink))
    if soft_cap is not None or sink is not None:
        raise TypeError("`soft_cap` and `sink` need real logits; got complex ones.")
    return SoftmaxOptions(TEMPERATURE.checked(temperature))
