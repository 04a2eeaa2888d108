"""Differentiable row statistics: on one device, and merged over the shards of a row."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxact._dispatch.call import Call
from jaxact._dispatch.labels import at_label, holds_label
from jaxact._dispatch.primitive import row_operation
from jaxact._rows.arithmetic import constant_where
from jaxact._rows.derivatives import Backward, differentiable, mapped_like
from jaxact._rows.records import Labels, Logits, RowStatistics, as_tile
from jaxact._rows.sharding import shard_maximum, shard_total
from jaxact_kernels.maths.logits import capped, is_confident, is_empty, nonempty
from jaxact_kernels.maths.online import merge_differentiably
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.precision import at_least, lowest, widen_as_rounded
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.maths.statistics import Statistics
from jaxact_kernels.maths.statistics_gradient import (
    OptionGradients,
    StatisticsGradient,
    gradient_factors,
)
from jaxact_kernels.xla import kernel as xla
from jaxact_kernels.xla.logarithms import log, log1p

NORMALISER = Statistics()
WITH_MEAN_GAP = Statistics(mean_gap=True)


class StatisticsOperands(NamedTuple):
    logits: Logits
    gap_weights: Array | None
    label: Array | None
    kept: Array | None
    known: RowStatistics | None


def statistics_forward(
    static: tuple[Call, Statistics], operands: StatisticsOperands
) -> RowStatistics:
    (call, program), logits = static, operands.logits
    tile = as_tile(logits, gap_weights=operands.gap_weights)
    program = dataclasses.replace(program, has_cap=logits.soft_cap is not None)
    values = operands.known or RowStatistics(**row_operation(program, call, tile))
    if operands.label is None or operands.kept is None:
        return values
    values = mapped_like(values, operands.kept)
    if operands.known:
        return values
    raw = widen_as_rounded(at_label(logits.x, operands.label, call))
    logit = capped(raw, tile)
    if logits.soft_cap is not None:
        # The back end's tanh may round differently from this one.
        is_top = (raw == values.uncapped_max) | (logit > values.max)
        logit = jnp.where(is_top & holds_label(logits.x, operands.label, call), values.max, logit)
    return values._replace(label_logit=logit)


def statistics_backward(
    static: tuple[Call, Statistics], step: Backward[StatisticsOperands, RowStatistics]
) -> Any:
    (call, program), operands, saved, wanted = static, step.operands, step.saved, step.wanted
    tile = as_tile(
        operands.logits,
        gap_weights=operands.gap_weights,
        label=operands.label,
        kept=operands.kept,
        max=saved.max,
        uncapped_max=saved.uncapped_max,
        rest=saved.rest,
        mean_gap=saved.mean_gap,
    )
    factors = gradient_factors(tile | as_tile(saved), as_tile(step.cotangents))
    found: dict[str, Any] = {}
    if wanted.logits.x:
        found |= row_operation(StatisticsGradient(program.weighting), call, tile, factors)
    if wanted.logits.inverse_temperature or wanted.logits.soft_cap or wanted.gap_weights:
        factors |= as_tile(
            winner_weight_cotangent=step.cotangents.winner_weight,
            other_weight_cotangent=step.cotangents.other_weight,
        )
        found |= xla.run(OptionGradients(program.weighting), tile | factors, call.axes)
    gradients = step.no_gradients
    of_logits = gradients.logits._replace(
        x=found.get("dx"),
        inverse_temperature=found.get("d_inverse_temperature"),
        soft_cap=found.get("d_soft_cap"),
    )
    return gradients._replace(logits=of_logits, gap_weights=found.get("d_gap_weights"))


_statistics = differentiable(statistics_forward, statistics_backward)


def local_statistics(
    call: Call,
    logits: Logits,
    program: Statistics = NORMALISER,
    *,
    gap_weights: Array | None = None,
    labels: Labels | None = None,
    known: RowStatistics | None = None,
) -> RowStatistics:
    """The statistics of this device's classes. Rows whose label is padding get no gradient.

    Values that are `known` already are not computed again, but get their derivatives here.
    """
    gap_weights = gap_weights if program.weighting else None
    known = jax.lax.stop_gradient(known)

    def with_labels(label: Array | None, kept: Array | None) -> RowStatistics:
        return _statistics(
            (call, program), StatisticsOperands(logits, gap_weights, label, kept, known)
        )

    if labels is None:
        return with_labels(None, None)
    # Logits that are broadcast against the labels are reduced once, since vmap leaves them out.
    for axis, (own, size) in enumerate(zip(logits.x.shape, labels.column.shape, strict=True)):
        if own == 1 != size:
            with_labels = _mapped_along(with_labels, axis)
    return with_labels(labels.column, labels.kept)


def _mapped_along(function: Any, axis: int) -> Any:
    """`function`, applied to each slice of size 1."""

    def on_slice(*arrays: Array) -> Any:
        results = function(*(jnp.expand_dims(array, axis) for array in arrays))
        return jax.tree.map(lambda result: result.squeeze(axis), results)

    return jax.vmap(on_slice, axis, axis)


def merge_shards(program: RowProgram, call: Call, row: Tile, state: Tile) -> Tile:
    maximum = functools.partial(shard_maximum, call=call)
    total = functools.partial(shard_total, call=call)
    return merge_differentiably(program, row, state, maximum, total)


def whole_rows(
    call: Call,
    program: Statistics,
    local: RowStatistics,
    inverse_temperature: Array | None,
    labels: Labels | None = None,
) -> RowStatistics:
    """The statistics of whole rows from the local ones. An empty row's have no derivatives."""
    values = as_tile(local, uncapped_max=None)
    if labels:
        # Padding becomes an empty row, whatever it holds.
        empty = {"max": lowest(local.max), "rest": -1.0}
        values = {n: jnp.where(labels.kept, v, empty.get(n, 0.0)) for n, v in values.items()}
    own = values
    if call.axis_name:
        row = as_tile(inverse_temperature=inverse_temperature)
        merged = merge_shards(program, call, row, program.resume(own))
        values = dataclasses.replace(program, log=log).finish(row, merged)
        if labels:
            values["label_logit"] = shard_total(own["label_logit"], call)
    if program.weighting:
        values = values | {"weighted_distance": shard_total(_distance_from(values, own), call)}
    return RowStatistics(
        **{name: constant_where(is_empty(values["rest"]), value) for name, value in values.items()}
    )


def _distance_from(whole: Tile, own: Tile) -> Array:
    """A shard's weighted distance from the whole row's maximum, with that one's derivative.

    The shard's own maximum enters only for its own winner. Measured from it, the other classes
    would add a large term to the winner's gradient, and the merge would take it away again.
    """

    def from_maximum(value: Array) -> Array:
        is_finite = jnp.abs(whole["max"]) < jnp.inf
        distance = jnp.where(is_finite, value, 0.0) - jnp.where(is_finite, whole["max"], 0.0)
        return at_least(distance, lowest(distance))

    holds_winner = (own["max"] == whole["max"]) & is_confident(whole["rest"])
    of_winner = own["winner_weight"] * jnp.where(holds_winner, 0.0, from_maximum(own["max"]))
    of_others = own["other_weight"] * from_maximum(jax.lax.stop_gradient(own["max"]))
    return own["weighted_distance"] + of_others + of_winner


def statistics(
    call: Call,
    logits: Logits,
    program: Statistics = NORMALISER,
    *,
    gap_weights: Array | None = None,
    labels: Labels | None = None,
    known: RowStatistics | None = None,
) -> RowStatistics:
    """`local_statistics`, merged over the devices that share each row."""
    local = local_statistics(
        call, logits, program, gap_weights=gap_weights, labels=labels, known=known
    )
    return whole_rows(call, program, local, logits.inverse_temperature, labels)


def log_total(values: RowStatistics) -> Array:
    """`log(sum(exp(gap)))`, and 0 for an empty row."""
    return log1p(nonempty(values.rest))


def log_normaliser(values: RowStatistics) -> Array:
    """The logsumexp of each row."""
    finite = jnp.where(values.max == jnp.inf, jnp.inf, values.max + log_total(values))
    return jnp.where(is_empty(values.rest), -jnp.inf, finite)


def entropy_of(values: RowStatistics) -> Array:
    assert values.mean_gap is not None
    return log_total(values) - values.mean_gap
