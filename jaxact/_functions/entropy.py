"""`entropy` and `log_prob_and_entropy`."""

from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments.calls import Axis, AxisName, Settings, compiled, settings_for
from jaxact._arguments.labels import LabelOperands, LabelOptions, label_operands
from jaxact._arguments.logits import as_logits
from jaxact._arguments.options import ONE, SOFT_CAP, TEMPERATURE
from jaxact._dispatch.call import Call, RowFunction
from jaxact._dispatch.settings import Implementation
from jaxact._rows.label_losses import label_log_prob_and_entropy
from jaxact._rows.labels import locate_labels
from jaxact._rows.records import Logits
from jaxact._rows.sharding import on_shards
from jaxact._rows.statistics import WITH_MEAN_GAP, entropy_of, statistics

_ENTROPY = RowFunction("entropy")
_WITH_LOG_PROB = RowFunction("log_prob_and_entropy")


def entropy(
    logits: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    temperature: ArrayLike = ONE,
    soft_cap: ArrayLike | None = None,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array:
    """`-sum(p * log(p))` in nats, for `p = softmax(logits)`.

    Masked and `-inf` classes contribute 0, and a row with no class left gives 0. The arguments
    are those of `softmax`, with a positive `temperature`.

    Returns:
        One value per row, in at least float32.

    Raises:
        ValueError: If shapes do not fit, or an option is out of range.

    Examples:
        >>> print(jaxact.entropy(jnp.array([[0.0, 0.0, -jnp.inf]])))
        [0.693]
    """
    settings = settings_for(logits, axis, implementation, axis_name)
    return _entropy(
        settings, logits, where, TEMPERATURE.checked(temperature), SOFT_CAP.checked(soft_cap)
    )


@compiled(_ENTROPY.name)
def _entropy(
    settings: Settings, x: ArrayLike, where: ArrayLike | None, *options: ArrayLike | None
) -> Array:
    call, logits = as_logits(_ENTROPY, settings, "logits", x, where, *options)
    return on_shards(_entropy_on_shard, call, logits).squeeze(call.axes)


def _entropy_on_shard(call: Call, logits: Logits) -> Array:
    return entropy_of(statistics(call, logits, WITH_MEAN_GAP))


def log_prob_and_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    ignore_index: int | None = None,
    temperature: ArrayLike = ONE,
    soft_cap: ArrayLike | None = None,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> tuple[Array, Array]:
    """`log_softmax(logits)[label]` and `entropy(logits)` from one pass, both differentiable.

    Both are 0 for padding, and NaN for a label past the last class. A label on a masked class has
    the log-probability `-inf`, and its row's true entropy. The arguments are those of
    `softmax_cross_entropy_with_integer_labels`.

    Returns:
        The log-probability and the entropy of each example, in at least float32.

    Raises:
        ValueError: If shapes do not fit, or an option is out of range.
        TypeError: If `labels` are not integers.

    Examples:
        >>> print(*jaxact.log_prob_and_entropy(jnp.array([[2.0, 0.0]]), jnp.array([1])))
        [-2.127] [0.365]
    """
    options = LabelOptions(
        ignore_index, TEMPERATURE.checked(temperature), SOFT_CAP.checked(soft_cap)
    )
    settings = settings_for(logits, axis, implementation, axis_name)
    return _with_log_prob(settings, logits, labels, where, options)


@compiled(_WITH_LOG_PROB.name)
def _with_log_prob(
    settings: Settings,
    logits: ArrayLike,
    labels: ArrayLike,
    where: ArrayLike | None,
    options: LabelOptions,
) -> tuple[Array, Array]:
    call, operands = label_operands(_WITH_LOG_PROB, settings, logits, labels, where, options)
    log_prob, row_entropy = on_shards(_with_log_prob_on_shard, call, operands)
    return log_prob.squeeze(call.axes), row_entropy.squeeze(call.axes)


def _with_log_prob_on_shard(call: Call, operands: LabelOperands) -> tuple[Array, Array]:
    logits, classes = operands.logits, operands.logits.x.shape[call.axes[0]]
    labels = locate_labels(call, operands.label, classes, logits.where, masked_is_padding=False)
    values = statistics(call, logits, WITH_MEAN_GAP, labels=labels)
    return label_log_prob_and_entropy(values, logits.inverse_temperature, labels)
