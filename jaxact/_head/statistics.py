"""The statistics of projected logits, merged over ranges of classes."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxact._head.loop import over_tiles
from jaxact._head.products import logits_wanted, project, with_products
from jaxact._head.records import Head, Operands, Tokens
from jaxact._head.tiling import tiling_for
from jaxact._rows.derivatives import Backward, differentiable
from jaxact._rows.metrics import Prediction, earlier_of, local_prediction
from jaxact._rows.records import Logits, RowStatistics, as_tile
from jaxact._rows.statistics import (
    StatisticsOperands,
    local_statistics,
    statistics_backward,
    statistics_forward,
)
from jaxact_kernels.maths.online import merge_parts
from jaxact_kernels.maths.statistics import Statistics


class Summary(NamedTuple):
    """What to find out about each token's logits."""

    head: Head
    program: Statistics
    predicts: bool = False


Found = tuple[RowStatistics, Prediction | None]


def _operands(program: Statistics, x: Array, tile: Operands, first: Array) -> StatisticsOperands:
    tokens, vocabulary = tile
    assert tokens.labels is not None
    logits = Logits(x, vocabulary.where, tokens.inverse_temperature, tokens.soft_cap)
    column = jnp.maximum(tokens.labels.column, -1) - first
    gap_weights = vocabulary.class_weights if program.weighting else None
    return StatisticsOperands(logits, gap_weights, column, tokens.kept, None)


def tile_statistics(summary: Summary, x: Array, tile: Operands) -> Found:
    """Those of whole rows of logits that are at hand, for a caller that differentiates them."""
    (head, program, predicts), labels = summary, tile.tokens.labels
    logits, gap_weights, *_ = _operands(program, x, tile, jnp.int32(0))
    values = local_statistics(head.call, logits, program, gap_weights=gap_weights, labels=labels)
    return values, local_prediction(head.call, logits) if predicts else None


def _merge(program: Statistics, tokens: Tokens, earlier: Found, later: Found) -> Found:
    both: Any = jax.tree.map(lambda *pair: jnp.stack(pair), earlier[0], later[0])
    row = as_tile(inverse_temperature=tokens.inverse_temperature)
    state = merge_parts(
        program, jax.tree.map(lambda v: v[None], row), program.resume(as_tile(both)), 0
    )
    merged = program.finish(row, {name: value[0] for name, value in state.items()})
    merged["label_logit"] = both.label_logit.sum(0)
    if both.uncapped_max is not None:
        merged["uncapped_max"] = both.uncapped_max.max(0)
    return RowStatistics(**merged), earlier[1] and later[1] and earlier_of(earlier[1], later[1])


def _forward(summary: Summary, operands: Operands) -> Found:
    head, program, predicts = summary

    def step(tile: Operands, first: Array, *_: None) -> tuple[Found, None]:
        given = _operands(program, project(head, tile)[0], tile, first)
        prediction = local_prediction(head.call, given.logits, first) if predicts else None
        return (statistics_forward((head.call, program), given), prediction), None

    tiling = tiling_for(head, operands, whole_rows=False)
    return over_tiles(head, tiling, step, operands, merge=functools.partial(_merge, program))[0]


def _backward(summary: Summary, step: Backward[Operands, Found]) -> Operands:
    """Given a whole row's statistics, the gradient in any of its logits needs no others."""
    (head, program, _), (tokens, vocabulary) = summary, step.wanted
    of_x: Any = logits_wanted(step.wanted)[0]
    of_logits = Logits(of_x, None, tokens.inverse_temperature, tokens.soft_cap)
    wanted: Any = StatisticsOperands(
        of_logits, program.weighting and vocabulary.class_weights, None, None, None
    )

    def gradients(tile: Operands, first: Array, saved: RowStatistics, cotangents: Any) -> Any:
        given = _operands(program, project(head, tile)[0], tile, first)
        found = statistics_backward(
            (head.call, program), Backward(given, saved, cotangents, wanted)
        )
        of_tokens, of_vocabulary = step.no_gradients
        of_tokens = of_tokens._replace(
            inverse_temperature=found.logits.inverse_temperature, soft_cap=found.logits.soft_cap
        )
        if wanted.gap_weights:
            summed = jnp.sum(found.gap_weights, 0, keepdims=True)
            of_vocabulary = of_vocabulary._replace(class_weights=summed)
        of_options = Operands(of_tokens, of_vocabulary)
        return with_products(head, [found.logits.x], of_options, tile, step.wanted)

    operands, tiling = step.operands, tiling_for(head, step.operands, whole_rows=False)
    found = over_tiles(
        head, tiling, gradients, operands, extras=step.saved[0], cotangents=step.cotangents[0]
    )
    return Operands(*found)


# Those of this device's classes. Value and gradient take four matrix products.
projected_statistics = differentiable(_forward, _backward, has_aux=True)
