"""A caller's own Pallas TPU kernel cannot lower jaxact's primitives, and gets plain operations."""

from collections.abc import Callable
from typing import Any

import jax

# Earlier versions cannot lower jaxact's derivative rules in a kernel either.
IS_SUPPORTED = jax.__version_info__ >= (0, 12)


def plain_inside_pallas(usual: Callable[[Any], Any], plain: Callable[[Any], Any], x: Any) -> Any:
    """`usual(x)`, or in a Pallas TPU kernel `plain(x)`."""
    return jax.lax.platform_dependent(x, default=usual, mosaic=plain) if IS_SUPPORTED else usual(x)
