"""`softmax` and `log_softmax`."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments import (
    Axis,
    AxisName,
    Call,
    Options,
    as_floats,
    is_complex,
    row_operands,
    static,
)
from jaxact._complex import complex_softmax
from jaxact._derivatives import Backward, differentiable, frozen_where
from jaxact._options import ONE, given
from jaxact._primitive import row_operation
from jaxact._settings import Implementation
from jaxact._sharding import on_shards
from jaxact._statistics import from_normalisers, local_statistics, pick, scale_gradient
from jaxact_kernels.maths.logits import is_empty, locate, logits, masked, probabilities
from jaxact_kernels.maths.program import Tile, narrow, scaled
from jaxact_kernels.maths.softmax import LogSoftmax, LogSoftmaxGradient, Softmax, SoftmaxGradient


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
        implementation: "auto", "xla", "pallas", "interpret_gpu" or "interpret_tpu".
        axis_name: The `shard_map` or `pmap` axis over which the classes are split.

    >>> print(jaxact.softmax(jnp.array([5.0, 2.0, -1.0, 3.0])))
    [0.842 0.042 0.002 0.114]
    """
    options = {} if temperature is ONE else given(temperature=temperature)
    return _normalise(x, where, options, "softmax", static(axis), implementation, axis_name)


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
    options = {} if temperature is ONE else given(temperature=temperature)
    return _normalise(x, where, options, "log_softmax", static(axis), implementation, axis_name)


def _softmax_backward(call: Call, step: Backward) -> Tile:
    tile, g = step.saved | pick(step.operands, "scale"), step.cotangents["y"]
    dx = row_operation(SoftmaxGradient(), call, tile, {"g": g})["dx"]
    return {"x": dx} | scale_gradient(
        functools.partial(from_normalisers, probabilities, call), step, g
    )


def _log_softmax_backward(call: Call, step: Backward) -> Tile:
    normaliser = local_statistics(call, step.operands, known=pick(step.saved, "max", "rest"))
    g = step.cotangents["y"]
    dx = row_operation(LogSoftmaxGradient(), call, step.operands | normaliser, {"g": g})["dx"]
    composed = functools.partial(from_normalisers, _log_probabilities, call)
    return {"x": dx} | scale_gradient(composed, step, g)


def _log_probabilities(tile: Tile) -> Array:
    classes = locate(tile)
    # At -inf the derivative in the logits is still defined, but not that in the temperature.
    impossible = scaled(logits(tile) - tile["max"], jax.lax.stop_gradient(pick(tile, "scale")))
    y = jnp.where(classes.live, classes.gap, impossible) - tile["log_total"]
    return masked(frozen_where(is_empty(tile["rest"]), y), tile, -jnp.inf)


_RULES = {
    "softmax": differentiable(functools.partial(row_operation, Softmax()), _softmax_backward),
    "log_softmax": differentiable(
        functools.partial(row_operation, LogSoftmax()), _log_softmax_backward
    ),
}
_FORMULAS = {"softmax": probabilities, "log_softmax": _log_probabilities}


def _on_shard(call: Call, operands: Tile) -> Array:
    if call.axis_name:
        return from_normalisers(_FORMULAS[call.name], call, operands)
    return _RULES[call.name](call, operands)["y"]


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _normalise(
    x: ArrayLike,
    where: ArrayLike | None,
    options: Options,
    name: str,
    axis: Axis,
    implementation: str,
    axis_name: AxisName,
) -> Array:
    if is_complex(x):
        return complex_softmax(name, x, axis, where, options, implementation, axis_name)
    x = as_floats("x", x)
    call, operands = row_operands(
        name, {"x": ("x", x)}, where, options, axis, implementation, axis_name
    )
    return narrow(on_shards(_on_shard, call, operands, per_class=True), x.dtype)
