"""`logmeanexp`."""

from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxact._arguments.arrays import as_floats, as_mask, is_complex, with_result_dtype
from jaxact._arguments.calls import Axis, AxisName, Settings, compiled, settings_for
from jaxact._arguments.logits import as_logits
from jaxact._dispatch.call import Call, RowFunction
from jaxact._dispatch.settings import Implementation
from jaxact._functions.complex import check_complex_call
from jaxact._rows.derivatives import differentiable
from jaxact._rows.records import Logits
from jaxact._rows.sharding import on_shards
from jaxact._rows.statistics import log_normaliser, statistics
from jaxact_kernels.maths.mean import MeanStatistics
from jaxact_kernels.maths.precision import narrow

_LOGMEANEXP = RowFunction("logmeanexp")


def logmeanexp(
    x: ArrayLike,
    axis: Axis = None,
    where: ArrayLike | None = None,
    keepdims: bool = False,
    *,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array:
    """`log(mean(exp(x)))` along `axis`, without overflow, and accurate when all of `x` is small.

    A `-inf` entry counts in the mean, and a masked one does not. A row with no entry left gives
    `-inf` and a zero gradient. The arguments are those of `logsumexp`.

    Returns:
        One value per row, in `dtype` or else in that of `x`.

    Raises:
        ValueError: As for `softmax`.
        TypeError: As for `softmax`.

    Examples:
        >>> print(f"{jaxact.logmeanexp(jnp.array([1e-8, 3e-8])):.4e}")
        2.0000e-08
    """
    return _logmeanexp(
        (settings_for(x, axis, implementation, axis_name, dtype), keepdims), x, where
    )


@compiled(_LOGMEANEXP.name)
def _logmeanexp(static: tuple[Settings, bool], x: ArrayLike, where: ArrayLike | None) -> Array:
    settings, keepdims = static
    if is_complex(x):
        check_complex_call(_LOGMEANEXP, settings)
        return jax.nn.logmeanexp(x, settings.axis, as_mask(where), keepdims)
    x, dtype = with_result_dtype(as_floats("x", x), settings.dtype)
    call, logits = as_logits(_LOGMEANEXP, settings, "x", x, where)
    value = on_shards(_on_shard, call, logits)
    return narrow(value if keepdims else value.squeeze(call.axes), dtype)


def _on_shard(call: Call, logits: Logits) -> Array:
    values = statistics(call, logits, MeanStatistics(is_part=bool(call.axis_name)))
    return _with_derivatives_of(
        None, (jax.lax.stop_gradient(values.log_mean), log_normaliser(values))
    )


# The derivatives are logsumexp's, since the two differ by a constant.
_with_derivatives_of: Any = differentiable(
    lambda _, both: both[0], lambda _, step: (None, step.cotangents)
)
