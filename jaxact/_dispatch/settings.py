"""The `implementation` argument, and the program-wide setting that stands in for "auto"."""

import os
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, get_args

import jax

Implementation = Literal["auto", "xla", "llvm", "pallas", "interpret_gpu", "interpret_tpu"]
"""The routes that a call may ask for."""


class Request(NamedTuple):
    """The route asked for."""

    implementation: str
    is_strict: bool  # it raises where any other falls back to XLA
    is_eager: bool = False  # the call is a program of its own


def _checked(source: str, value: str) -> str:
    if value not in get_args(Implementation):
        choices = ", ".join(map(repr, get_args(Implementation)))
        raise ValueError(f"{source} must be one of {choices}; got {value!r}.")
    return value


# A user context is part of jit's cache key, so a change of setting traces the program again.
_setting = jax.make_user_context(
    _checked("JAXACT_IMPLEMENTATION", os.environ.get("JAXACT_IMPLEMENTATION") or "auto")
)


def use_implementation(value: Implementation) -> AbstractContextManager[None]:
    """A context in which `value` replaces `implementation="auto"` in every call.

    Calls that the chosen kernels cannot take go through XLA, and `explain` tells which. Outside
    any such context, the setting is the environment variable `JAXACT_IMPLEMENTATION`, as it was
    when jaxact was imported.

    Returns:
        The context manager.

    Raises:
        ValueError: If `value` is not an `Implementation`.

    Examples:
        >>> with jaxact.use_implementation("xla"):
        ...     print(jaxact.softmax(jnp.zeros(4)))
        [0.25 0.25 0.25 0.25]
    """
    return _setting(_checked("The implementation", value))


def resolve(implementation: str, is_eager: bool) -> Request:
    """The request that a call being traced now makes."""
    if _checked("`implementation`", implementation) == "auto":
        return Request(_setting.value, is_strict=False, is_eager=is_eager)
    return Request(implementation, is_strict=True)
