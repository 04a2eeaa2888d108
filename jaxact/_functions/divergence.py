"""`softmax_kl_divergence`."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments.arrays import as_floats, as_mask, same_precision
from jaxact._arguments.calls import Axis, AxisName, Settings, compiled, settings_for
from jaxact._arguments.logits import rows_of
from jaxact._arguments.options import ONE, TEMPERATURE
from jaxact._dispatch.call import Call, RowFunction
from jaxact._dispatch.primitive import row_operation
from jaxact._dispatch.settings import Implementation
from jaxact._rows.arithmetic import constant_where
from jaxact._rows.composed import from_normalised, normalised, temperature_gradient
from jaxact._rows.derivatives import Backward, differentiable, mapped_like
from jaxact._rows.records import Logits, RowStatistics, as_tile
from jaxact._rows.sharding import on_shards, shard_total
from jaxact_kernels.maths.divergence import Divergence, DivergenceGradient, DivergenceTargetGradient
from jaxact_kernels.maths.logits import is_empty
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.xla import kernel as xla

_KL = RowFunction("softmax_kl_divergence")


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
    settings = settings_for(logits, axis, implementation, axis_name)
    return _kl(settings, logits, target_logits, where, TEMPERATURE.checked(temperature))


class _Pair(NamedTuple):
    model: Logits
    target_x: Array

    @property
    def target(self) -> Logits:
        return self.model._replace(x=self.target_x)


class _Result(NamedTuple):
    divergence: Array
    model: RowStatistics
    target: RowStatistics


@compiled
def _kl(
    settings: Settings,
    logits: ArrayLike,
    target_logits: ArrayLike,
    where: ArrayLike | None,
    temperature: ArrayLike | None,
) -> Array:
    x, where = as_floats("logits", logits), as_mask(where)
    x, target_x = same_precision(x, as_floats("target_logits", target_logits, beside=x))
    rows = rows_of(_KL, settings, {"logits": x, "target_logits": target_x, "where": where})
    pair = _Pair(rows.logits(x, where, temperature), rows.logits(target_x, where, temperature).x)
    return on_shards(_on_shard, rows.call, pair).squeeze(rows.call.axes)


def _on_shard(call: Call, pair: _Pair) -> Array:
    if call.axis_name:
        return from_normalised(functools.partial(_formula, call), call, pair.model, pair.target)
    return _rule(call, pair).divergence


def _compared(model: Tile, target: Tile) -> Tile:
    """Two normalised tiles as one."""
    return model | as_tile(
        target_x=target["x"],
        target_max=target["max"],
        target_rest=target["rest"],
        target_log_total=target["log_total"],
    )


def _formula(call: Call, model: Tile, target: Tile) -> Array:
    local = xla.run(Divergence(), _compared(model, target), call.axes)["divergence"]
    return shard_total(constant_where(is_empty(model["rest"]), local), call)


def _forward(call: Call, pair: _Pair) -> _Result:
    model, target = normalised(call, pair.model), normalised(call, pair.target)
    divergence = row_operation(Divergence(), call, _compared(model, target))["divergence"]
    normalisers = [RowStatistics(tile["max"], tile["rest"]) for tile in (model, target)]
    return _Result(divergence, *mapped_like(normalisers, jnp.any(divergence == 0.0)))


def _backward(call: Call, step: Backward[_Pair, _Result]) -> Any:
    pair, saved, cotangent = step.operands, step.saved, step.cotangents.divergence
    model, target = (
        normalised(call, pair.model, saved.model),
        normalised(call, pair.target, saved.target),
    )
    tile = _compared(model, target)
    tile["divergence"] = jnp.where(saved.divergence == jnp.inf, 0.0, saved.divergence)
    linear = {"divergence_cotangent": cotangent}

    of_model, of_target = step.no_gradients
    if step.wanted.model.x:
        of_model = Logits(row_operation(DivergenceGradient(), call, tile, linear)["dx"])
    if step.wanted.target_x:
        of_target = row_operation(DivergenceTargetGradient(), call, tile, linear)["dx"]
    if step.wanted.model.inverse_temperature:
        formula = functools.partial(_formula, call)
        gradient = temperature_gradient(formula, call, cotangent, pair.model, pair.target)
        of_model = of_model._replace(inverse_temperature=gradient)
    return _Pair(of_model, of_target)


_rule = differentiable(_forward, _backward)
