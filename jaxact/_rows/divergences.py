"""The divergence between two rows of logits, Kullback-Leibler or Jensen-Shannon, and its rule."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxact._dispatch.call import Call
from jaxact._dispatch.primitive import row_operation, vary_alike
from jaxact._rows.arithmetic import constant_where
from jaxact._rows.composed import from_normalised, normalised, option_gradients
from jaxact._rows.derivatives import Backward, differentiable, mapped_like
from jaxact._rows.records import Logits, RowStatistics, as_tile
from jaxact._rows.sharding import shard_total
from jaxact._rows.soft_cap import soft_capped, with_cap_applied
from jaxact_kernels.maths.divergence import Divergence, DivergenceGradient, DivergenceTargetGradient
from jaxact_kernels.maths.jensen_shannon import JensenShannon, JensenShannonGradient
from jaxact_kernels.maths.logits import is_empty
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.xla import kernel as xla
from jaxact_kernels.xla.logarithms import log, log1p


class Pair(NamedTuple):
    model: Logits
    target_x: Array
    beta: Array | None = None  # the target's share in a Jensen-Shannon mixture; None for KL

    @property
    def target(self) -> Logits:
        return self.model._replace(x=self.target_x)

    @property
    def programs(self) -> tuple[RowProgram, RowProgram, RowProgram]:
        """For the value, the gradient in the model, and that in the target."""
        if self.beta is None:
            return Divergence(), DivergenceGradient(), DivergenceTargetGradient()
        return JensenShannon(), JensenShannonGradient(), JensenShannonGradient(of_target=True)


class _Result(NamedTuple):
    divergence: Array
    model: RowStatistics
    target: RowStatistics


def divergence(call: Call, pair: Pair) -> Array:
    """That of whole rows, from this device's classes."""
    target_x = soft_capped(pair.target_x, pair.model.soft_cap)
    pair = Pair(with_cap_applied(pair.model), target_x, pair.beta)
    return _composed(call, pair) if call.axis_name else _rule(call, pair).divergence


def _compared(pair: Pair, model: Tile, target: Tile) -> Tile:
    """Two normalised tiles as one."""
    of_target = {f"target_{name}": target[name] for name in ("x", "max", "rest", "log_total")}
    return model | of_target | as_tile(beta=pair.beta)


def _composed(call: Call, pair: Pair) -> Array:
    """The divergence under ordinary autodiff."""

    program = (
        Divergence()
        if pair.beta is None
        else JensenShannon(for_autodiff=True, log=log, log1p_small=log1p)
    )

    def formula(model: Tile, target: Tile) -> Array:
        tile = _compared(pair, model, target)
        sums = xla.totals(program, program.terms(vary_alike(tile)), tile, call.axes)
        whole = {name: shard_total(each, call) for name, each in sums.items()}
        return constant_where(is_empty(model["rest"]), program.finish(tile, whole)["divergence"])

    return from_normalised(formula, call, pair.model, pair.target)


def _forward(call: Call, pair: Pair) -> _Result:
    model, target = normalised(call, pair.model), normalised(call, pair.target)
    value = row_operation(pair.programs[0], call, _compared(pair, model, target))["divergence"]
    normalisers = [RowStatistics(tile["max"], tile["rest"]) for tile in (model, target)]
    return _Result(value, *mapped_like(normalisers, jnp.any(value == 0.0)))


def _backward(call: Call, step: Backward[Pair, _Result]) -> Any:
    pair, saved, cotangent = step.operands, step.saved, step.cotangents.divergence
    model, target = map(functools.partial(normalised, call), (pair.model, pair.target), saved[1:])
    tile = _compared(pair, model, target)
    if pair.beta is None:
        tile["divergence"] = jnp.where(saved.divergence == jnp.inf, 0.0, saved.divergence)
    of_x, of_target_x = (
        row_operation(program, call, tile, {"divergence_cotangent": cotangent})["dx"]
        if is_wanted
        else None
        for program, is_wanted in zip(
            pair.programs[1:], (step.wanted.model.x, step.wanted.target_x), strict=True
        )
    )
    of_temperature = of_beta = None
    if step.wanted.model.inverse_temperature or step.wanted.beta:

        def at(options: Any, pair: Pair) -> Array:
            model = pair.model._replace(inverse_temperature=options[0])
            return _composed(call, Pair(model, pair.target_x, options[1]))

        options = pair.model.inverse_temperature, pair.beta
        of_temperature, of_beta = option_gradients(at, call, cotangent, options, pair)
    return Pair(Logits(of_x, None, of_temperature), of_target_x, of_beta)  # type: ignore[arg-type]


_rule = differentiable(_forward, _backward)
