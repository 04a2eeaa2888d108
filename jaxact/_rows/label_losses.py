"""What follows from a row's statistics and its label. The fused linear functions share these."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxact._rows.arithmetic import apply_weight, constant_where
from jaxact._rows.records import Labels, LossOptions, RowStatistics
from jaxact._rows.statistics import entropy_of, log_total
from jaxact_kernels.maths.logits import is_empty, is_winner
from jaxact_kernels.maths.statistics import SMOOTHING_UNIT, Statistics, Weighting


def loss_statistics(options: LossOptions) -> Statistics:
    """Only those that the options need."""
    return Statistics(weighting=None if options.label_smoothing is None else Weighting.SMOOTHING)


def label_loss(
    values: RowStatistics, inverse_temperature: Array | None, labels: Labels, options: LossOptions
) -> Array:
    """The integer-label cross-entropy with all its options."""
    loss = apply_weight(labels.weight, negative_log_prob(values, inverse_temperature))
    if (smoothing := options.label_smoothing) is not None:
        assert values.class_count is not None
        each_class = smoothing / jnp.maximum(values.class_count, 1.0) * (1 / SMOOTHING_UNIT)
        spread = weighted_cross_entropy(values, inverse_temperature, each_class)
        loss = apply_weight(1.0 - smoothing, loss) + spread
    if options.z_loss is not None:
        loss += z_term(values, inverse_temperature, options.z_loss)
    if options.token_weights is not None:
        # A token without weight is padding, whatever its label holds.
        labels = labels._replace(out_of_range=labels.out_of_range & (options.token_weights != 0.0))
        loss = apply_weight(jnp.where(labels.kept, options.token_weights, 0.0), loss)
    return for_examples(loss, values, labels)


def label_log_prob_and_entropy(
    values: RowStatistics, inverse_temperature: Array | None, labels: Labels
) -> tuple[Array, Array]:
    if labels.on_masked_class is not None:
        assert values.label_logit is not None
        logit = jnp.where(labels.on_masked_class, -jnp.inf, values.label_logit)
        values = values._replace(label_logit=logit)
    log_prob = -negative_log_prob(values, inverse_temperature)
    return for_examples(log_prob, values, labels), for_examples(entropy_of(values), values, labels)


def weighted_cross_entropy(
    values: RowStatistics, inverse_temperature: Array | None = None, factor: Array | None = None
) -> Array:
    """Minus the weighted sum of all log-probabilities, times a `factor` that goes in early."""
    assert values.winner_weight is not None and values.other_weight is not None
    assert values.weighted_distance is not None
    weight = apply_weight(factor, values.winner_weight + values.other_weight)
    distance = apply_weight(factor, values.weighted_distance)
    return weight * log_total(values) - apply_weight(inverse_temperature, distance)


def scaled_log_normaliser(values: RowStatistics, inverse_temperature: Array | None) -> Array:
    """The logsumexp of the logits over the temperature, and 0 for an empty row."""
    return apply_weight(inverse_temperature, _peak(values)) + log_total(values)


def z_term(values: RowStatistics, inverse_temperature: Array | None, z_loss: Array) -> Array:
    log_normaliser = scaled_log_normaliser(values, inverse_temperature)
    return apply_weight(apply_weight(z_loss, log_normaliser), log_normaliser)


def example_weight(kept: Array, dtype: DTypeLike, *factors: Array | None) -> Array:
    """What each example counts for in a mean: the product of the factors that are on, or 0."""
    weight = kept.astype(dtype)
    for factor in jax.tree.leaves(factors):
        weight *= jnp.where(kept, factor, 0.0)
    return weight


def _peak(values: RowStatistics) -> Array:
    return jnp.where(is_empty(values.rest), 0.0, values.max)


def negative_log_prob(values: RowStatistics, inverse_temperature: Array | None) -> Array:
    assert values.label_logit is not None
    distance = values.label_logit - _peak(values)
    is_label_winner = is_winner(apply_weight(inverse_temperature, distance), values.rest)
    gap = apply_weight(inverse_temperature, jnp.where(is_label_winner, 0.0, distance))
    return log_total(values) - gap


def for_examples(value: Array, values: RowStatistics, labels: Labels) -> Array:
    """`value`, but a constant 0 for padding, and a constant NaN past the last class."""
    otherwise = jnp.where(labels.out_of_range, jnp.nan, jnp.zeros_like(value))
    return jnp.where(labels.kept, constant_where(is_empty(values.rest), value), otherwise)
