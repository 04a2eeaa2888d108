"""`softmax_focal_loss`."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments.calls import Axis, AxisName, Settings, compiled, settings_for
from jaxact._arguments.labels import LabelOperands, LabelOptions, label_operands
from jaxact._arguments.options import CLASS_WEIGHTS, GAMMA, ONE, SOFT_CAP, TEMPERATURE, TWO
from jaxact._dispatch.call import Call, RowFunction
from jaxact._dispatch.settings import Implementation
from jaxact._rows.arithmetic import apply_weight, constant_where
from jaxact._rows.label_losses import for_examples, negative_log_prob
from jaxact._rows.labels import locate_labels
from jaxact._rows.sharding import on_shards
from jaxact._rows.statistics import statistics
from jaxact_kernels.maths.logits import VANISHING_GAP
from jaxact_kernels.maths.series import expm1
from jaxact_kernels.xla.logarithms import log, log1p

_FOCAL = RowFunction("softmax_focal_loss")


def softmax_focal_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    gamma: ArrayLike = TWO,
    class_weights: ArrayLike | None = None,
    ignore_index: int | None = None,
    temperature: ArrayLike = ONE,
    soft_cap: ArrayLike | None = None,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array:
    """`-(1 - p)**gamma * log(p)` for each example, where `p = softmax(logits)[label]`.

    `1 - p` keeps its digits where `p` has rounded to 1. Padding, the edge cases and the other
    arguments are those of `softmax_cross_entropy_with_integer_labels`.

    Args:
        gamma: At least 0; a scalar or one value per example. The larger, the less easy examples
            count. 0 gives the cross-entropy.
        class_weights: One weight per class, which the focal loss's authors call alpha.

    Returns:
        One loss per example, in at least float32.

    Raises:
        ValueError: If shapes do not fit, or an option is out of range.
        TypeError: If `labels` are not integers.

    Examples:
        >>> print(jaxact.softmax_focal_loss(jnp.array([[2.0, 0.0]] * 3), jnp.array([0, 1, -1])))
        [0.002 1.65  0.   ]
    """
    options = LabelOptions(
        ignore_index,
        TEMPERATURE.checked(temperature),
        SOFT_CAP.checked(soft_cap),
        class_weights=CLASS_WEIGHTS.checked(class_weights),
        gamma=GAMMA.checked(gamma),
    )
    settings = settings_for(logits, axis, implementation, axis_name)
    return _focal_loss(settings, logits, labels, where, options)


@compiled(_FOCAL.name)
def _focal_loss(
    settings: Settings,
    logits: ArrayLike,
    labels: ArrayLike,
    where: ArrayLike | None,
    options: LabelOptions,
) -> Array:
    call, operands = label_operands(_FOCAL, settings, logits, labels, where, options)
    return on_shards(_on_shard, call, operands).squeeze(call.axes)


def _on_shard(call: Call, operands: LabelOperands) -> Array:
    logits, label, class_weights, options = operands
    labels = locate_labels(call, label, logits.x.shape[call.axes[0]], logits.where, class_weights)
    values = statistics(call, logits, labels=labels)
    cross_entropy = negative_log_prob(values, logits.inverse_temperature)
    loss = apply_weight(_focus(cross_entropy, options.gamma), cross_entropy)
    return for_examples(apply_weight(labels.weight, loss), values, labels)


def _focus(cross_entropy: Array, gamma: Array | None) -> Array:
    """`(1 - p)**gamma`."""
    is_hopeless = cross_entropy > -VANISHING_GAP
    log_p = jnp.where(is_hopeless, VANISHING_GAP, -cross_entropy)
    p = jnp.exp(log_p)
    miss = -expm1(log_p, p)
    if gamma is None:
        return constant_where(is_hopeless, miss * miss)
    vanished = miss < jnp.finfo(miss.dtype).tiny
    miss = jnp.where(vanished, 1.0, miss)
    # The derivatives go through the logarithm, since a tiny number's negative powers overflow.
    size, is_unlikely = jax.lax.stop_gradient(miss), p < 0.5
    of_small_miss = log(size) + log1p((miss - size) / size)
    exponent = gamma * jnp.where(is_unlikely, log1p(-jnp.where(is_unlikely, p, 0.0)), of_small_miss)
    power = jax.lax.stop_gradient(size**gamma) * jnp.exp(exponent - jax.lax.stop_gradient(exponent))
    return constant_where(is_hopeless, jnp.where(vanished & (gamma > 0.0), 0.0, power))
