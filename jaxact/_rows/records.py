"""The records that pass between the layers. An option that is off is None.

Their arrays have one rank and broadcast together. A value per row has class axes of size 1.
"""

from typing import NamedTuple

from jax import Array

from jaxact_kernels.maths.operands import Tile


class Logits(NamedTuple):
    """Logits, with the options that make a distribution of them."""

    x: Array
    where: Array | None = None
    inverse_temperature: Array | None = None
    soft_cap: Array | None = None
    segment: Array | None = None


class RowStatistics(NamedTuple):
    """The values per row that `maths.statistics.Statistics` finds, and the logit at the label."""

    max: Array
    rest: Array
    uncapped_max: Array | None = None
    mean_gap: Array | None = None
    weighted_distance: Array | None = None
    winner_weight: Array | None = None
    other_weight: Array | None = None
    class_count: Array | None = None
    deficit: Array | None = None
    log_mean: Array | None = None
    label_logit: Array | None = None


class Labels(NamedTuple):
    """Integer labels, as one device sees them."""

    column: Array  # counted from this device's first class
    kept: Array  # False for padding, and past the last class
    out_of_range: Array  # past the last class, in an example that is not padding
    on_masked_class: Array | None  # where that is not padding
    weight: Array | None  # that of the label's class


class LossOptions(NamedTuple):
    """A loss's options that have a value per row."""

    label_smoothing: Array | None = None
    z_loss: Array | None = None
    token_weights: Array | None = None
    gamma: Array | None = None


def as_tile(record: Logits | RowStatistics | None = None, **arrays: Array | None) -> Tile:
    """The arrays that are present, by name, as the tile maths takes them."""
    named = (record._asdict() if record else {}) | arrays
    return {name: value for name, value in named.items() if value is not None}
