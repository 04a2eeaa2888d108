"""What a training step logs beside an integer-label loss."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxact._dispatch.call import Call
from jaxact._dispatch.primitive import row_operation
from jaxact._rows.label_losses import example_weight, label_loss, scaled_log_normaliser
from jaxact._rows.records import Labels, Logits, LossOptions, RowStatistics, as_tile
from jaxact._rows.sharding import shard_index, shard_maximum
from jaxact_kernels.maths.hardmax import FirstMaximum


class TokenMetrics(NamedTuple):
    """One value per token, with no gradient. All are 0 for padding.

    Attributes:
        cross_entropy: The loss without z-loss or token weight.
        logsumexp: Of the logits after cap and temperature. z-loss is a multiple of its square.
        prediction: The first class with the largest logit.
        weight: Token weight times class weight. Its sum is what "mean" divides by.
    """

    cross_entropy: Array
    logsumexp: Array
    prediction: Array
    weight: Array


class Prediction(NamedTuple):
    """The first maximum among some of a row's classes."""

    logit: Array
    column: Array


def local_prediction(call: Call, logits: Logits, first: Array | int = 0) -> Prediction:
    """That of these classes, whose columns count from `first`."""
    # No Pallas kernel takes it, which is no reason to refuse the loss.
    call = dataclasses.replace(call, request=call.request._replace(is_strict=False))
    tile = jax.lax.stop_gradient(as_tile(x=logits.x, where=logits.where))
    found = row_operation(FirstMaximum(), call, tile)
    return Prediction(found["max"], found["first_column"] + first)


def earlier_of(earlier: Prediction, later: Prediction) -> Prediction:
    is_beaten = later.logit > earlier.logit
    return Prediction(*(jnp.where(is_beaten, *pair) for pair in zip(later, earlier, strict=True)))


def token_metrics(
    call: Call,
    values: RowStatistics,
    inverse_temperature: Array | None,
    labels: Labels,
    options: LossOptions,
    local: Prediction,
    local_classes: int,
) -> TokenMetrics:
    """From the statistics of whole rows, and the prediction among this device's classes."""
    values, inverse_temperature, labels, options, local = jax.lax.stop_gradient(
        (values, inverse_temperature, labels, options, local)
    )
    column = local.column
    if call.axis_name:
        leads = ~(local.logit < shard_maximum(local.logit, call))
        column = column + shard_index(call) * local_classes
        column = -shard_maximum(jnp.where(leads, -column, jnp.iinfo(column.dtype).min), call)
    if options.token_weights is not None:
        labels = labels._replace(out_of_range=labels.out_of_range & (options.token_weights != 0.0))
    plain = LossOptions(label_smoothing=options.label_smoothing)
    return TokenMetrics(
        label_loss(values, inverse_temperature, labels, plain),
        jnp.where(labels.kept, scaled_log_normaliser(values, inverse_temperature), 0.0),
        jnp.where(labels.kept, column, 0),
        example_weight(labels.kept, values.rest.dtype, options.token_weights, labels.weight),
    )
