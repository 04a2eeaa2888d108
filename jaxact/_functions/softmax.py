"""`softmax` and `log_softmax`."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments.arrays import as_floats, is_complex
from jaxact._arguments.calls import Axis, AxisName, Settings, compiled, settings_for
from jaxact._arguments.logits import as_logits
from jaxact._arguments.options import ONE, TEMPERATURE
from jaxact._dispatch.call import Call, RowFunction
from jaxact._dispatch.primitive import row_operation
from jaxact._dispatch.settings import Implementation
from jaxact._functions.complex import complex_softmax
from jaxact._rows.composed import from_normalised, log_softmax_of, softmax_of, temperature_gradient
from jaxact._rows.derivatives import Backward, differentiable
from jaxact._rows.records import Logits, RowStatistics, as_tile
from jaxact._rows.sharding import on_shards
from jaxact._rows.statistics import local_statistics
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.precision import narrow
from jaxact_kernels.maths.softmax import LogSoftmax, LogSoftmaxGradient, Softmax, SoftmaxGradient

_SOFTMAX = RowFunction("softmax")
_LOG_SOFTMAX = RowFunction("log_softmax")


def softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    temperature: ArrayLike = ONE,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array:
    """Probabilities from logits: `exp(x / temperature)`, normalised to sum to 1 along `axis`.

    Masked and `-inf` classes get 0, and so does a whole row with no class left. A NaN or `+inf`
    logit makes its row NaN. The backward pass saves only the result.

    Args:
        x: The logits.
        axis: The axis or axes of the classes; None for all.
        where: False removes a class, whatever `x` holds there. Broadcasts against `x`.
        temperature: Positive; a scalar or one value per row.
        implementation: "auto", "xla", "llvm", "pallas", "interpret_gpu" or "interpret_tpu".
        axis_name: The `shard_map` or `pmap` axis over which the classes are split.

    >>> print(jaxact.softmax(jnp.array([5.0, 2.0, -1.0, 3.0])))
    [0.842 0.042 0.002 0.114]
    """
    settings = settings_for(x, axis, implementation, axis_name)
    return _softmax(settings, x, where, TEMPERATURE.checked(temperature))


@compiled
def _softmax(
    settings: Settings, x: ArrayLike, where: ArrayLike | None, temperature: ArrayLike | None
) -> Array:
    return _normalise(_SOFTMAX, _softmax_on_shard, jax.nn.softmax, settings, x, where, temperature)


def _softmax_on_shard(call: Call, logits: Logits) -> Array:
    if call.axis_name:
        return from_normalised(softmax_of, call, logits)
    return _softmax_rule(call, logits)


def _softmax_forward(call: Call, logits: Logits) -> Array:
    return row_operation(Softmax(), call, as_tile(logits))["y"]


def _softmax_backward(call: Call, step: Backward[Logits, Array]) -> Any:
    tile = as_tile(y=step.saved, inverse_temperature=step.operands.inverse_temperature)
    dx = row_operation(SoftmaxGradient(), call, tile, {"y_cotangent": step.cotangents})["dx"]
    return _gradients(softmax_of, call, step, step.cotangents, dx)


_softmax_rule = differentiable(_softmax_forward, _softmax_backward)


def log_softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    temperature: ArrayLike = ONE,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array:
    """Log-probabilities from logits: `z - logsumexp(z)` along `axis`, for `z = x / temperature`.

    Masked classes get `-inf`, and so does a whole row with no class left. A NaN or `+inf` logit
    makes its row NaN. The arguments are those of `softmax`.

    >>> print(f"{jaxact.log_softmax(jnp.array([20.0, 0.0]))[0]:.4e}")
    -2.0612e-09
    """
    settings = settings_for(x, axis, implementation, axis_name)
    return _log_softmax(settings, x, where, TEMPERATURE.checked(temperature))


@compiled
def _log_softmax(
    settings: Settings, x: ArrayLike, where: ArrayLike | None, temperature: ArrayLike | None
) -> Array:
    return _normalise(
        _LOG_SOFTMAX, _log_softmax_on_shard, jax.nn.log_softmax, settings, x, where, temperature
    )


def _log_softmax_on_shard(call: Call, logits: Logits) -> Array:
    if call.axis_name:
        return from_normalised(log_softmax_of, call, logits)
    return _log_softmax_rule(call, logits)[0]


def _log_softmax_forward(call: Call, logits: Logits) -> tuple[Array, RowStatistics]:
    found = row_operation(LogSoftmax(), call, as_tile(logits))
    return found["log_y"], RowStatistics(found["max"], found["rest"])


def _log_softmax_backward(call: Call, step: Backward[Logits, tuple[Array, RowStatistics]]) -> Any:
    cotangent, values = (
        step.cotangents[0],
        local_statistics(call, step.operands, known=step.saved[1]),
    )
    tile = as_tile(step.operands) | as_tile(values)
    dx = row_operation(LogSoftmaxGradient(), call, tile, {"y_cotangent": cotangent})["dx"]
    return _gradients(log_softmax_of, call, step, cotangent, dx)


_log_softmax_rule = differentiable(_log_softmax_forward, _log_softmax_backward)


def _normalise(
    function: RowFunction,
    on_shard: Callable[[Call, Logits], Array],
    peer: Callable[..., Array],
    settings: Settings,
    x: ArrayLike,
    where: ArrayLike | None,
    temperature: ArrayLike | None,
) -> Array:
    if is_complex(x):
        return complex_softmax(peer, function, settings, x, where, temperature)
    x = as_floats("x", x)
    call, logits = as_logits(function, settings, "x", x, where, temperature)
    return narrow(on_shards(on_shard, call, logits, per_class=True), x.dtype)


def _gradients(
    formula: Callable[[Tile], Array],
    call: Call,
    step: Backward[Logits, Any],
    cotangent: Array,
    dx: Array,
) -> Logits:
    if not step.wanted.inverse_temperature:
        return Logits(dx)
    return Logits(dx, None, temperature_gradient(formula, call, cotangent, step.operands))
