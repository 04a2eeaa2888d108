"""Softmax cross-entropy for one-hot and soft labels."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments.arrays import as_floats, same_precision, with_rank
from jaxact._arguments.calls import Axis, AxisName, Settings, compiled, settings_for
from jaxact._arguments.labels import LabelOptions, class_or_example_mask
from jaxact._arguments.logits import rows_of
from jaxact._arguments.options import (
    CLASS_WEIGHTS,
    LABEL_SMOOTHING,
    ONE,
    SOFT_CAP,
    TEMPERATURE,
    Z_LOSS,
    ZERO,
)
from jaxact._dispatch.call import Call, RowFunction
from jaxact._dispatch.primitive import vary_alike
from jaxact._dispatch.settings import Implementation
from jaxact._rows.composed import from_normalised, log_softmax_of
from jaxact._rows.label_losses import weighted_cross_entropy, z_term
from jaxact._rows.records import Logits, LossOptions, RowStatistics, as_tile
from jaxact._rows.sharding import on_shards, shard_total
from jaxact._rows.shared_form import with_shared_form
from jaxact._rows.statistics import statistics
from jaxact_kernels.maths import logits as maths
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.precision import widen
from jaxact_kernels.maths.statistics import Statistics, Weighting

_DENSE = RowFunction("softmax_cross_entropy")


def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    label_smoothing: ArrayLike = ZERO,
    z_loss: ArrayLike = ZERO,
    class_weights: ArrayLike | None = None,
    temperature: ArrayLike = ONE,
    soft_cap: ArrayLike | None = None,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array:
    """`-sum(labels * log_softmax(logits))` for each example.

    A zero label on a `-inf` logit contributes 0; a positive one makes the loss `+inf`. The other
    arguments are those of `softmax_cross_entropy_with_integer_labels`. Smoothing and z-loss apply
    to a row of zero labels too, so mark padding with `where`.

    Args:
        logits: Unnormalised log-probabilities.
        labels: One-hot or soft labels, which broadcast against `logits`.
        where: False removes a class with its label. Without the class axis, it masks examples.

    Returns:
        One loss per example, in at least float32.

    Raises:
        ValueError: If shapes do not fit, or an option is out of range.

    Examples:
        >>> logits, labels = jnp.array([[0.0, -jnp.inf]]), jnp.array([[1.0, 0.0]])
        >>> print(jaxact.softmax_cross_entropy(logits, labels))
        [0.]
    """
    options = LabelOptions(
        None,
        TEMPERATURE.checked(temperature),
        SOFT_CAP.checked(soft_cap),
        LABEL_SMOOTHING.checked(label_smoothing),
        Z_LOSS.checked(z_loss),
        CLASS_WEIGHTS.checked(class_weights),
    )
    settings = settings_for(logits, axis, implementation, axis_name)
    return _dense(settings, logits, labels, where, options)


class _Targets(NamedTuple):
    labels: Array
    class_weights: Array | None
    options: LossOptions


@compiled(_DENSE.name)
def _dense(
    settings: Settings,
    logits: ArrayLike,
    labels: ArrayLike,
    where: ArrayLike | None,
    options: LabelOptions,
) -> Array:
    x = as_floats("logits", logits)
    x, labels = same_precision(x, as_floats("labels", labels, beside=x))
    remedy = "For class indices, use softmax_cross_entropy_with_integer_labels."
    arrays = {"logits": x, "labels": labels}
    where = class_or_example_mask(where, rows_of(_DENSE, settings, arrays, remedy))
    rows = rows_of(_DENSE, settings, arrays | {"where": where})
    model = rows.logits(x, where, options.temperature, options.soft_cap)
    targets = _Targets(
        with_rank(labels, len(rows.shape)), options.per_class(rows), options.per_row(rows)
    )

    def on_shard(call: Call, operands: tuple[Logits, _Targets]) -> Array:
        usual, shared = (functools.partial(form, call) for form in (_loss, _loss_of_shared_logits))
        if model.x.shape != rows.shape:
            return shared(*operands)
        # A collective must stay in sight of a vmap that names its axis.
        return usual(*operands) if call.axis_name else with_shared_form(usual, shared, *operands)

    return on_shards(on_shard, rows.call, (model, targets)).squeeze(rows.call.axes)


def _weights(call: Call, logits: Logits, targets: _Targets) -> Array:
    """The factor on each log-probability: its label, smoothed and weighted."""
    weights, smoothing = targets.labels, targets.options.label_smoothing
    if smoothing is None and targets.class_weights is None:
        return weights
    weights = maths.masked(widen(weights), as_tile(logits), 0.0)
    if smoothing is not None:
        live = maths.logits(as_tile(logits)) != -jnp.inf
        count = shard_total(jnp.sum(live, call.axes, jnp.int32, keepdims=True), call)
        each_class = smoothing / jnp.maximum(count, 1).astype(smoothing.dtype)
        kept, each_class, _ = vary_alike((1.0 - smoothing, each_class, live))
        weights = kept * weights + jnp.where(live, each_class, 0.0)
    return weights if targets.class_weights is None else weights * targets.class_weights


def _with_z_loss(loss: Array, values: RowStatistics, logits: Logits, targets: _Targets) -> Array:
    z_loss = targets.options.z_loss
    return loss if z_loss is None else loss + z_term(values, logits.inverse_temperature, z_loss)


def _loss(call: Call, logits: Logits, targets: _Targets) -> Array:
    program = Statistics(weighting=Weighting.LABELS)
    values = statistics(call, logits, program, gap_weights=_weights(call, logits, targets))
    loss = weighted_cross_entropy(values, logits.inverse_temperature)
    return _with_z_loss(loss, values, logits, targets)


def _loss_of_shared_logits(call: Call, logits: Logits, targets: _Targets) -> Array:
    """Logits that several sets of labels share are normalised once."""

    def loss(tile: Tile) -> Array:
        # Infinities are counted apart, so that the work for each pair is plain products.
        weights = maths.masked(widen(_weights(call, logits, targets)), tile, 0.0)
        log_p = log_softmax_of(tile)
        impossible = log_p == -jnp.inf
        finite = _row_products(call, weights, jnp.where(impossible, 0.0, log_p))
        ruled_out = _row_products(call, weights, impossible.astype(log_p.dtype))
        infinite = jnp.where(ruled_out > 0.0, jnp.inf, jnp.where(ruled_out < 0.0, -jnp.inf, 0.0))
        values = RowStatistics(tile["max"], tile["rest"])
        return _with_z_loss(shard_total(infinite - finite, call), values, logits, targets)

    return from_normalised(loss, call, logits)


def _row_products(call: Call, left: Array, right: Array) -> Array:
    """`sum(left * right)` along the classes, as a matrix product where the rows pair up."""
    axes = list(range(left.ndim))
    rows = [axis for axis in axes if axis - left.ndim not in call.axes]
    products = jnp.einsum(left, axes, right, axes, rows, precision=jax.lax.Precision.HIGHEST)
    return jnp.expand_dims(products, call.axes)
