"""`entropy` and `log_prob_and_entropy`."""

import functools

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments import Axis, AxisName, Call, Options, as_floats, row_operands, static
from jaxact._label_losses import WITH_ENTROPY, entropy_of, label_log_prob_and_entropy
from jaxact._labels import label_operands, locate_labels
from jaxact._options import ONE, given
from jaxact._settings import Implementation
from jaxact._sharding import on_shards
from jaxact._statistics import statistics
from jaxact_kernels.maths.program import Tile


def entropy(
    logits: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    temperature: ArrayLike = ONE,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array:
    """`-sum(p * log(p))` in nats, for `p = softmax(logits)`, in at least float32.

    Masked and `-inf` classes contribute 0, and a row with no class left gives 0. The arguments
    are those of `softmax`.

    >>> print(jaxact.entropy(jnp.array([[0.0, 0.0, -jnp.inf]])))
    [0.693]
    """
    options = given(temperature=temperature)
    return _entropy(logits, where, options, static(axis), implementation, axis_name)


def log_prob_and_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    temperature: ArrayLike = ONE,
    soft_cap: ArrayLike | None = None,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> tuple[Array, Array]:
    """`log_softmax(logits)[label]` and `entropy(logits)` from one pass, both differentiable.

    Both are 0 for padding, and NaN for a label past the last class. The arguments are those of
    `softmax_cross_entropy_with_integer_labels`.

    >>> print(*jaxact.log_prob_and_entropy(jnp.array([[2.0, 0.0]]), jnp.array([1])))
    [-2.127] [0.365]
    """
    options = given(temperature=temperature, soft_cap=soft_cap)
    return _with_log_prob(logits, labels, where, options, static(axis), implementation, axis_name)


def _entropy_on_shard(call: Call, operands: Tile) -> Array:
    return entropy_of(statistics(call, operands, WITH_ENTROPY))


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _entropy(
    logits: ArrayLike,
    where: ArrayLike | None,
    options: Options,
    axis: Axis,
    implementation: str,
    axis_name: AxisName,
) -> Array:
    arrays = {"x": ("logits", as_floats("logits", logits))}
    call, operands = row_operands(
        "entropy", arrays, where, options, axis, implementation, axis_name
    )
    return on_shards(_entropy_on_shard, call, operands).squeeze(call.axes)


def _with_log_prob_on_shard(call: Call, operands: Tile) -> tuple[Array, Array]:
    row = locate_labels(call, operands, operands["x"].shape[call.axes[0]])
    return label_log_prob_and_entropy(row | statistics(call, row, WITH_ENTROPY))


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _with_log_prob(
    logits: ArrayLike,
    labels: ArrayLike,
    where: ArrayLike | None,
    options: Options,
    axis: Axis,
    implementation: str,
    axis_name: AxisName,
) -> tuple[Array, Array]:
    name = "log_prob_and_entropy"
    call, operands = label_operands(
        name, logits, labels, where, options, axis, implementation, axis_name
    )
    log_prob, spread = on_shards(_with_log_prob_on_shard, call, operands)
    return log_prob.squeeze(call.axes), spread.squeeze(call.axes)
