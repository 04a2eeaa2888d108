"""What follows from a row's statistics and its label. The fused linear functions share these."""

import jax.numpy as jnp
from jax import Array

from jaxact._derivatives import frozen_where, times
from jaxact._statistics import log_total
from jaxact_kernels.maths.logits import is_empty, is_winner
from jaxact_kernels.maths.program import Tile, scaled
from jaxact_kernels.maths.statistics import Statistics

WITH_ENTROPY = Statistics(mean_gap=True)


def loss_statistics(operands: Tile) -> Statistics:
    """Only those that the options need."""
    return Statistics(weighting="smoothing" if "label_smoothing" in operands else None)


def surprise(row: Tile) -> Array:
    """Minus the label's log-probability."""
    gap = row["label_logit"] - row["max"]
    if "scale" in row:
        gap = times(row["scale"], gap)
    return log_total(row) - jnp.where(is_winner(gap, row["rest"]), 0.0, gap)


def entropy_of(row: Tile) -> Array:
    return log_total(row) - row["mean_gap"]


def weighted_surprise(row: Tile) -> Array:
    """Minus the weighted sum of all log-probabilities."""
    return (row["winner_weight"] + row["other_weight"]) * log_total(row) - row["weighted_gap"]


def for_examples(value: Array, row: Tile) -> Array:
    """`value`, but 0 for padding, and NaN with a NaN gradient for a label past the last class."""
    kept = jnp.where(row["keep"], frozen_where(is_empty(row["rest"]), value), 0.0)
    return kept * jnp.where(row["stray"], jnp.nan, jnp.ones_like(kept))


def label_loss(row: Tile) -> Array:
    """The integer-label cross-entropy with all its options."""
    row = row | {"max": jnp.where(is_empty(row["rest"]), 0.0, row["max"])}
    loss = surprise(row)
    if "label_weight" in row:
        loss = times(row["label_weight"], loss)
    if "label_smoothing" in row:
        share, uniform = (
            row["label_smoothing"],
            weighted_surprise(row) / jnp.maximum(row["count"], 1.0),
        )
        loss = times(1.0 - share, loss) + times(share, uniform)
    if "z_loss" in row:
        log_normaliser = scaled(row["max"], row) + log_total(row)
        loss += (row["z_loss"] * log_normaliser) * log_normaliser
    return for_examples(loss, row)


def label_log_prob_and_entropy(row: Tile) -> tuple[Array, Array]:
    row = row | {"max": jnp.where(is_empty(row["rest"]), 0.0, row["max"])}
    return for_examples(-surprise(row), row), for_examples(entropy_of(row), row)
