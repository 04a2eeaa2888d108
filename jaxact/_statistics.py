"""Differentiable row statistics: on one device, and merged over the shards of a row."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxact import _xla
from jaxact._arguments import Call
from jaxact._derivatives import Backward, differentiable, frozen_where, recomputed
from jaxact._labels import at_label
from jaxact._primitive import row_operation
from jaxact._sharding import shard_maximum, shard_total
from jaxact_kernels.maths.logits import capped, is_empty, nonempty
from jaxact_kernels.maths.program import RowProgram, Tile, lowest, merge, pinned, scaled, widen
from jaxact_kernels.maths.statistics import (
    OptionGradients,
    Statistics,
    StatisticsGradient,
    gradient_coefficients,
)

NORMALISER = Statistics()
_ROW_INPUTS = ("x", "where", "scale", "cap", "weights")
STATISTICS_INPUTS = (*_ROW_INPUTS, "label", "keep")
_KNOWN = "known_"


def pick(tile: Tile, *names: str) -> Tile:
    """Those of the named entries that `tile` has."""
    return {name: tile[name] for name in names if name in tile}


class _Query(NamedTuple):
    call: Call
    program: Statistics


def _forward(query: _Query, operands: Tile) -> Tile:
    known = {n.removeprefix(_KNOWN): v for n, v in operands.items() if n.startswith(_KNOWN)}
    if known:
        return known
    values = row_operation(query.program, query.call, pick(operands, *_ROW_INPUTS))
    if "label" not in operands:
        return values
    logit = pinned(at_label(operands["x"], operands["label"], query.call))
    values["label_logit"] = capped(logit, operands)
    # Padding becomes an empty row, whatever it holds.
    empty = {"max": lowest(logit), "rest": -1.0}
    return {
        name: jnp.where(operands["keep"], values[name], empty.get(name, 0.0)) for name in values
    }


def _backward(query: _Query, step: Backward) -> Tile:
    tile = pick(step.operands, *STATISTICS_INPUTS) | pick(step.saved, "max", "rest", "mean_gap")
    factors = gradient_coefficients(tile | step.saved, step.cotangents)
    weighting, gradients = query.program.weighting, {}
    if "x" in step.wanted:
        gradients["x"] = row_operation(StatisticsGradient(weighting), query.call, tile, factors)[
            "dx"
        ]
    if options := step.wanted & {"scale", "cap", "weights"}:
        weights = pick(step.cotangents, "winner_weight", "other_weight")
        factors |= {"g_" + name: value for name, value in weights.items()}
        found = _xla.run(OptionGradients(weighting, options), tile | factors, query.call.axes)
        gradients |= {name: found["d" + name] for name in options}
    return gradients


_statistics = differentiable(_forward, _backward)


def local_statistics(
    call: Call, operands: Tile, program: Statistics = NORMALISER, known: Tile | None = None
) -> Tile:
    """The statistics of this device's classes; with a "label", its "label_logit" too.

    Values that are `known` already are not computed again, but get their derivatives here.
    """
    given = {_KNOWN + name: jax.lax.stop_gradient(value) for name, value in (known or {}).items()}
    return _statistics(_Query(call, program), pick(operands, *STATISTICS_INPUTS) | given)


def merge_shards(program: RowProgram, call: Call, row: Tile, state: Tile) -> Tile:
    maximum = functools.partial(shard_maximum, call=call)
    return merge(program, row, state, maximum, functools.partial(shard_total, call=call))


def whole_row(call: Call, operands: Tile, program: Statistics, local: Tile) -> Tile:
    """The statistics of whole rows from the local ones. An empty row's have no derivatives."""
    values = local
    if call.axis_name:
        values = program.finish(
            operands, merge_shards(program, call, operands, program.resume(local))
        )
        values |= {
            name: shard_total(value, call) for name, value in pick(local, "label_logit").items()
        }
    return {name: frozen_where(is_empty(values["rest"]), value) for name, value in values.items()}


def statistics(
    call: Call, operands: Tile, program: Statistics = NORMALISER, known: Tile | None = None
) -> Tile:
    return whole_row(call, operands, program, local_statistics(call, operands, program, known))


def log_total(values: Tile) -> Array:
    """`log(sum(exp(gap)))`, and 0 for an empty row."""
    return jnp.log1p(nonempty(values["rest"]))


def log_normaliser(values: Tile) -> Array:
    """The logsumexp of each row."""
    finite = scaled(values["max"], values) + log_total(values)
    overflowed = values["max"] == jnp.inf
    return jnp.where(is_empty(values["rest"]), -jnp.inf, jnp.where(overflowed, jnp.inf, finite))


def from_normalisers(
    formula: Callable[[Tile], Array], call: Call, operands: Tile, prefixes: tuple[str, ...] = ("",)
) -> Array:
    """`formula` of the operands and of each set of logits' normaliser, under ordinary autodiff.

    This serves where a backward pass cannot: across devices, and for the temperature's gradient.
    """
    constant = jax.lax.stop_gradient(operands)
    known = {p: local_statistics(call, constant | {"x": constant[p + "x"]}) for p in prefixes}

    @recomputed
    def apply(operands: Tile) -> Array:
        # Widened here, so that the gradients through both paths add up before they are rounded.
        return formula(with_normalisers(call, jax.tree.map(pinned, operands), known))

    return apply(operands)


def with_normalisers(call: Call, tile: Tile, known: dict[str, Tile]) -> Tile:
    """`tile` with a differentiable "max", "rest" and "log_total" under each prefix in `known`."""
    found = dict(tile)
    for prefix, local in known.items():
        values = statistics(call, tile | {"x": tile[prefix + "x"]}, known=local)
        values["log_total"] = log_total(values)
        found |= {prefix + name: value for name, value in values.items()}
    return found


def scale_gradient(composed: Callable[[Tile], Array], step: Backward, cotangent: Array) -> Tile:
    """The gradient of `composed` in the inverse temperature, if that is wanted."""
    if "scale" not in step.wanted:
        return {}
    _, pullback = jax.vjp(
        lambda scale: composed(step.operands | scale), pick(step.operands, "scale")
    )
    return pullback(widen(cotangent))[0]
