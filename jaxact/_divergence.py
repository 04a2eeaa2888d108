"""`softmax_kl_divergence`."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact import _xla
from jaxact._arguments import Axis, AxisName, Call, Options, as_floats, filled, row_operands, static
from jaxact._derivatives import Backward, differentiable, frozen_where
from jaxact._options import ONE, given
from jaxact._primitive import row_operation
from jaxact._settings import Implementation
from jaxact._sharding import on_shards, shard_total
from jaxact._statistics import from_normalisers, scale_gradient, with_normalisers
from jaxact_kernels.maths.divergence import Divergence, DivergenceGradient
from jaxact_kernels.maths.logits import is_empty
from jaxact_kernels.maths.program import Tile

_PREFIXES = ("", "target_")


def softmax_kl_divergence(
    logits: ArrayLike,
    target_logits: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    temperature: ArrayLike = ONE,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array:
    """`sum(q * log(q / p))`, for `q = softmax(target_logits)` and `p = softmax(logits)`.

    The result is at least float32, never negative, and accurate when the two are close. It is
    `+inf` if the target has a class that `logits` rules out, and 0 if the target has no class
    left. `temperature` applies to both; for distillation, multiply the result by its square. The
    other arguments are those of `softmax`.

    >>> print(jaxact.softmax_kl_divergence(jnp.array([[0.0, 0.0]]), jnp.array([[2.0, 0.0]])))
    [0.328]
    """
    options = given(temperature=temperature)
    return _kl(logits, target_logits, where, options, static(axis), implementation, axis_name)


def _forward(call: Call, operands: Tile) -> Tile:
    tile = with_normalisers(call, operands, {prefix: {} for prefix in _PREFIXES})
    normalisers = {p + name: tile[p + name] for p in _PREFIXES for name in ("max", "rest")}
    return normalisers | {"divergence": _for_targets(row_operation(Divergence(), call, tile), tile)}


def _for_targets(values: Tile, tile: Tile) -> Array:
    return jnp.where(is_empty(tile["target_rest"]), 0.0, values["divergence"])


def _backward(call: Call, step: Backward) -> Tile:
    known = {p: {name: step.saved[p + name] for name in ("max", "rest")} for p in _PREFIXES}
    tile = with_normalisers(call, step.operands, known)
    g, value = step.cotangents["divergence"], step.saved["divergence"]
    tile["divergence"] = jnp.where(value == jnp.inf, 0.0, value)
    linear = {
        "g_divergence": jnp.where(is_empty(tile["rest"]) | is_empty(tile["target_rest"]), 0.0, g)
    }
    gradients = {
        name: row_operation(DivergenceGradient(name), call, tile, linear)["gradient"]
        for name in sorted(step.wanted - {"scale"})
    }
    return gradients | scale_gradient(functools.partial(_composed, call), step, g)


def _composed(call: Call, operands: Tile) -> Array:
    def formula(tile: Tile) -> Array:
        local = _xla.run(Divergence(), tile, call.axes)
        return frozen_where(is_empty(tile["rest"]), shard_total(_for_targets(local, tile), call))

    return from_normalisers(formula, call, operands, _PREFIXES)


_divergence = differentiable(_forward, _backward)


def _on_shard(call: Call, operands: Tile) -> Array:
    return (
        _composed(call, operands) if call.axis_name else _divergence(call, operands)["divergence"]
    )


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _kl(
    logits: ArrayLike,
    target_logits: ArrayLike,
    where: ArrayLike | None,
    options: Options,
    axis: Axis,
    implementation: str,
    axis_name: AxisName,
) -> Array:
    name = "softmax_kl_divergence"
    arrays = {
        "x": ("logits", as_floats("logits", logits)),
        "target_x": ("target_logits", as_floats("target_logits", target_logits)),
    }
    call, operands = row_operands(name, arrays, where, options, axis, implementation, axis_name)
    operands["target_x"] = filled(operands["target_x"], operands["x"].shape)
    return on_shards(_on_shard, call, operands).squeeze(call.axes)
