"""`log_softmax`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxact._arguments.arrays import as_floats, is_complex, with_result_dtype
from jaxact._arguments.calls import Axis, AxisName, Settings, compiled, settings_for
from jaxact._arguments.logits import as_logits
from jaxact._arguments.options import ONE, SoftmaxOptions, softmax_options
from jaxact._dispatch.call import Call, RowFunction
from jaxact._dispatch.primitive import row_operation
from jaxact._dispatch.settings import Implementation
from jaxact._functions.complex import complex_softmax
from jaxact._rows.composed import from_normalised, kept_rows, log_softmax_of, logits_gradients
from jaxact._rows.derivatives import Backward, differentiable
from jaxact._rows.records import Logits, RowStatistics, as_tile
from jaxact._rows.sharding import on_shards
from jaxact._rows.statistics import local_statistics
from jaxact_kernels.maths.precision import emitted_dtype, narrow
from jaxact_kernels.maths.softmax import LogSoftmax, LogSoftmaxGradient

_LOG_SOFTMAX = RowFunction("log_softmax", may_be_greedy=True)


def log_softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    temperature: ArrayLike = ONE,
    soft_cap: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array:
    """Log-probabilities from logits: `z - logsumexp(z)` along `axis`, for `z = x / temperature`.

    Masked classes get `-inf`, and so does a whole row with no class left. A NaN or `+inf` logit
    makes its row NaN. The arguments are those of `softmax`.

    Returns:
        The log-probabilities, in `dtype` or else in that of `x`.

    Raises:
        ValueError: As for `softmax`.
        TypeError: As for `softmax`.

    Examples:
        >>> print(f"{jaxact.log_softmax(jnp.array([20.0, 0.0]))[0]:.4e}")
        -2.0612e-09
        >>> print(jaxact.log_softmax(jnp.array([1, 2], jnp.bfloat16), dtype=jnp.float32))
        [-1.313 -0.313]
    """
    settings = settings_for(x, axis, implementation, axis_name, dtype)
    return _log_softmax(settings, x, where, softmax_options(x, temperature, soft_cap, None))


@compiled(_LOG_SOFTMAX.name)
def _log_softmax(
    settings: Settings, x: ArrayLike, where: ArrayLike | None, options: SoftmaxOptions | None
) -> Array:
    temperature, soft_cap, _ = options or SoftmaxOptions()
    if is_complex(x):
        return complex_softmax(jax.nn.log_softmax, _LOG_SOFTMAX, settings, x, where, temperature)
    x, dtype = with_result_dtype(as_floats("x", x), settings.dtype)
    call, logits = as_logits(_LOG_SOFTMAX, settings, "x", x, where, temperature, soft_cap)
    return log_softmax_of_rows(call, logits, dtype)


def log_softmax_of_rows(call: Call, logits: Logits, dtype: DTypeLike) -> Array:
    """The log-softmax of checked operands."""

    def on_shard(call: Call, logits: Logits) -> Array:
        if call.axis_name:
            return _composed(call, logits)
        return _rule((call, emitted_dtype(logits.x.dtype, dtype)), logits)[0]

    return narrow(on_shards(on_shard, call, logits, per_class=True), dtype)


def _forward(static: tuple[Call, jnp.dtype], logits: Logits) -> tuple[Array, RowStatistics]:
    call, dtype = static
    program = LogSoftmax(has_cap=logits.soft_cap is not None, dtype=dtype)
    found = row_operation(program, call, as_tile(logits))
    return found.pop("log_y"), RowStatistics(**found)


def _backward(
    static: tuple[Call, jnp.dtype], step: Backward[Logits, tuple[Array, RowStatistics]]
) -> Any:
    call, logits, cotangent = static[0], step.operands, step.cotangents[0]
    values = local_statistics(call, logits, known=step.saved[1])
    tile = as_tile(logits, kept=kept_rows(logits)) | as_tile(values)
    dx = row_operation(LogSoftmaxGradient(), call, tile, {"y_cotangent": cotangent})["dx"]
    return logits_gradients(dx, _composed, call, cotangent, step.wanted, logits)


_rule = differentiable(_forward, _backward)
_composed = functools.partial(from_normalised, log_softmax_of)
