"""The sigmoid family and its slopes in NumPy float64, and errors in units in the last place."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import special

Values = np.ndarray[Any, Any]


@np.errstate(all="ignore")
def _logit(p: Values) -> tuple[Values, Values]:
    return special.logit(p), 1 / (p * (1 - p))


@np.errstate(all="ignore")
def _log1mexp(x: Values) -> tuple[Values, Values]:
    return np.where(x < 1, np.log(-np.expm1(-x)), np.log1p(-np.exp(-x))), 1 / np.expm1(x)


@np.errstate(all="ignore")
def _silu(x: Values) -> tuple[Values, Values]:
    bounded = np.clip(x, -1e3, 1e3)
    value = np.maximum(x, bounded) * special.expit(x)
    return value, special.expit(x) * (1 + bounded * special.expit(-x))


ELEMENTWISE: dict[str, Callable[[Values], tuple[Values, Values]]] = {
    "sigmoid": lambda x: (special.expit(x), special.expit(x) * special.expit(-x)),
    "log_sigmoid": lambda x: (special.log_expit(x), special.expit(-x)),
    "softplus": lambda x: (-special.log_expit(-x), special.expit(x)),
    "logit": _logit,
    "log1mexp": _log1mexp,
    "silu": _silu,
}


@np.errstate(all="ignore")
def ulp_error(found: Any, true: Values) -> Values:
    """The error of each element in ULP of its dtype. Results subnormal in float32 count as 0."""
    info = jnp.finfo(found.dtype)
    rounded = true.astype(found.dtype).astype(np.float64)
    found = np.asarray(found).astype(np.float64)
    spacing = 2.0 ** np.floor(np.log2(np.maximum(np.abs(true), float(info.tiny)))) * float(info.eps)
    error = np.nan_to_num(np.abs(found - true) / spacing, nan=np.inf, posinf=np.inf)
    same_limit = ~np.isfinite(rounded) & ((found == rounded) | np.isnan(found) & np.isnan(true))
    subnormal = np.maximum(np.abs(true), np.abs(found)) < 2 * np.finfo(np.float32).tiny
    return np.where(same_limit | subnormal, 0.0, error)
