"""The language-model head: projection and loss together, never holding all the logits."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jaxact._arguments import (
    AxisName,
    Call,
    Options,
    as_floats,
    as_mask,
    new_call,
    same_precision,
    with_rank,
)
from jaxact._chunks import SHARED, Head, projected_statistics, projected_total
from jaxact._derivatives import times
from jaxact._label_losses import (
    WITH_ENTROPY,
    label_log_prob_and_entropy,
    label_loss,
    loss_statistics,
)
from jaxact._labels import as_labels, class_vector, locate_labels, loss_options
from jaxact._options import ONE, ZERO, given
from jaxact._settings import Implementation
from jaxact._sharding import on_shards
from jaxact._statistics import STATISTICS_INPUTS, pick, whole_row
from jaxact_kernels.maths.program import Tile, working_dtype
from jaxact_kernels.maths.statistics import Statistics

Outputs = TypeVar("Outputs")


def linear_softmax_cross_entropy(
    hidden: ArrayLike,
    weights: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    token_weights: ArrayLike | None = None,
    reduction: Literal["none", "sum", "mean"] = "none",
    precision: PrecisionLike = None,
    chunk_size: int | None = None,
    where: ArrayLike | None = None,
    label_smoothing: ArrayLike = ZERO,
    z_loss: ArrayLike = ZERO,
    class_weights: ArrayLike | None = None,
    temperature: ArrayLike = ONE,
    soft_cap: ArrayLike | None = None,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array:
    """The integer-label cross-entropy of `hidden @ weights + bias`, one chunk of tokens at a time.

    Logits and gradient sums are at least float32. Labels, padding and the remaining options are
    as in `softmax_cross_entropy_with_integer_labels`.

    Args:
        hidden: Shape `(..., features)`.
        weights: Shape `(features, classes)`; for tied embeddings, `embedding.T`.
        labels: Class indices of shape `(...)`.
        bias: Shape `(classes,)`.
        token_weights: A factor on each token's loss.
        reduction: "mean" divides the sum by that of token weight times class weight over the
            tokens that are not padding, and is 0 if that is. Under `jax.grad`, "sum" and "mean"
            take three matrix products where "none" takes four.
        precision: That of the matrix products, as in `jax.lax.dot`.
        chunk_size: The most tokens in a chunk. By default a chunk has up to 2**26 logits.
        where: Shape `(classes,)`; False removes a class, such as one that pads the vocabulary.

    >>> hidden, weights = jnp.ones((3, 8)), jnp.zeros((8, 100))
    >>> print(jaxact.linear_softmax_cross_entropy(hidden, weights, jnp.array([4, 7, -100])))
    [4.605 4.605 0.   ]
    """
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"`reduction` must be 'none', 'sum' or 'mean'; got {reduction!r}.")
    options = given(
        token_weights=token_weights,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        class_weights=class_weights,
        temperature=temperature,
        soft_cap=soft_cap,
    )
    inputs = _Inputs(hidden, weights, labels, bias, where, options)
    settings = _Settings(precision, _checked_size(chunk_size), implementation, axis_name)
    return _cross_entropy(inputs, settings, reduction)


def linear_log_prob_and_entropy(
    hidden: ArrayLike,
    weights: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    precision: PrecisionLike = None,
    chunk_size: int | None = None,
    where: ArrayLike | None = None,
    temperature: ArrayLike = ONE,
    soft_cap: ArrayLike | None = None,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> tuple[Array, Array]:
    """`log_prob_and_entropy` of `hidden @ weights + bias`, one chunk of tokens at a time.

    Both results are 0 for padding. The arguments are those of `linear_softmax_cross_entropy`.

    >>> hidden, weights = jnp.ones((2, 8)), jnp.zeros((8, 100))
    >>> print(*jaxact.linear_log_prob_and_entropy(hidden, weights, jnp.array([4, -1])))
    [-4.605  0.   ] [4.605 0.   ]
    """
    options = given(temperature=temperature, soft_cap=soft_cap)
    inputs = _Inputs(hidden, weights, labels, bias, where, options)
    settings = _Settings(precision, _checked_size(chunk_size), implementation, axis_name)
    return _log_prob_and_entropy(inputs, settings)


class _Inputs(NamedTuple):
    hidden: ArrayLike
    weights: ArrayLike
    labels: ArrayLike
    bias: ArrayLike | None
    where: ArrayLike | None
    options: Options


class _Settings(NamedTuple):
    precision: PrecisionLike
    chunk_size: int | None
    implementation: str
    axis_name: AxisName

    def head(self, call: Call, program: Statistics) -> Head:
        return Head(call, program, self.precision, self.chunk_size)


def _checked_size(chunk_size: int | None) -> int | None:
    if chunk_size is None:
        return None
    if not isinstance(chunk_size, numbers.Integral) or chunk_size < 1:
        raise ValueError(f"`chunk_size` must be a positive static int or None; got {chunk_size!r}.")
    return int(chunk_size)


def _operands(name: str, inputs: _Inputs, settings: _Settings) -> tuple[Call, Tile]:
    hidden, weights = same_precision(
        as_floats("hidden", inputs.hidden), as_floats("weights", inputs.weights)
    )
    label = as_labels(inputs.labels)
    if weights.ndim != 2 or hidden.shape[-1:] != weights.shape[:1]:
        raise ValueError(
            "`hidden` must have shape (..., features) and `weights` (features, classes); got "
            f"{hidden.shape} and {weights.shape}. For tied embeddings, pass `embedding.T`."
        )
    if label.shape != hidden.shape[:-1]:
        raise ValueError(
            f"`labels` must have one class index per token, shape {hidden.shape[:-1]}; "
            f"got {label.shape}."
        )
    shape, dtype = (*label.shape, weights.shape[1]), working_dtype(hidden.dtype)
    call = new_call(name, -1, len(shape), settings.implementation, settings.axis_name)
    vectors = as_mask(inputs.where)
    if inputs.bias is not None:
        vectors["bias"] = as_floats("bias", inputs.bias).astype(dtype)
    operands = {"hidden": hidden, "projection": weights, "label": label[..., None]}
    operands |= {key: class_vector(key, value, shape, call) for key, value in vectors.items()}
    return call, operands | loss_options(inputs.options, shape, dtype, call)


def _on_token_shards(
    body: Callable[[Call, Tile, tuple[int, ...]], Outputs], call: Call, operands: Tile
) -> Outputs:
    """`body(call, operands, batch shape)` on each shard, with the tokens along one axis."""

    def flattened(call: Call, shards: Tile) -> Outputs:
        batch = shards["hidden"].shape[:-1]

        def flatten(name: str, value: Array) -> Array:
            if name in SHARED:
                return value if name == "projection" else value.reshape(1, value.shape[-1])
            width = value.shape[-1]
            return jnp.broadcast_to(value, (*batch, width)).reshape(math.prod(batch), width)

        flat = {name: flatten(name, value) for name, value in shards.items()}
        row = locate_labels(call, flat, flat["projection"].shape[1])
        if factors := [row.pop(name) for name in ("token_weights", "share") if name in row]:
            row["token_weights"] = functools.reduce(
                jnp.multiply, [jnp.where(row["keep"], f, 0.0) for f in factors]
            )
        return body(call, row, batch)

    layouts = {"hidden": [*range(-operands["hidden"].ndim, -1), None], "projection": [None, -1]}
    return on_shards(flattened, call, operands, layouts=layouts)


def _with_statistics(head: Head, row: Tile) -> Tile:
    local = projected_statistics(
        head, pick(row, "hidden", "projection", "bias", *STATISTICS_INPUTS)
    )
    return row | whole_row(head.call, row, head.program, local)


def _token_losses(head: Head, row: Tile) -> Array:
    losses = label_loss(_with_statistics(head, row))
    return times(row["token_weights"], losses) if "token_weights" in row else losses


@functools.partial(jax.jit, static_argnums=(1, 2))
def _cross_entropy(inputs: _Inputs, settings: _Settings, reduction: str) -> Array:
    call, operands = _operands("linear_softmax_cross_entropy", inputs, settings)
    program = loss_statistics(operands)

    def losses(call: Call, row: Tile, batch: tuple[int, ...]) -> Array:
        return _token_losses(settings.head(call, program), row).reshape(*batch, 1)

    def total(call: Call, row: Tile, batch: tuple[int, ...]) -> Array:
        head = settings.head(call, program)
        # With the classes sharded, a token's loss is not known until all its chunks are done.
        found = _token_losses(head, row) if call.axis_name else projected_total(head, row)["total"]
        return _shard_sum(found, batch)

    if reduction == "none":
        return _on_token_shards(losses, call, operands)[..., 0]
    if reduction == "mean":
        # Divided beforehand, so that the gradients need no second array to be scaled into.
        weight = jnp.sum(_on_token_shards(_total_weight, call, operands))
        share = jnp.where(weight == 0.0, 0.0, 1.0 / jnp.where(weight == 0.0, 1.0, weight))
        operands["share"] = with_rank(share, operands["label"].ndim)
    return jnp.sum(_on_token_shards(total, call, operands))


def _total_weight(_: Call, row: Tile, batch: tuple[int, ...]) -> Array:
    weights = row["keep"].astype(working_dtype(row["hidden"].dtype))
    return _shard_sum(
        math.prod(pick(row, "token_weights", "label_weight").values(), start=weights), batch
    )


def _shard_sum(values: Array, batch: tuple[int, ...]) -> Array:
    """This shard's sum, as its one entry in an array of the tokens' rank."""
    return jnp.sum(values).reshape([1] * (len(batch) + 1))


@functools.partial(jax.jit, static_argnums=1)
def _log_prob_and_entropy(inputs: _Inputs, settings: _Settings) -> tuple[Array, Array]:
    def both(call: Call, row: Tile, batch: tuple[int, ...]) -> list[Array]:
        row = _with_statistics(settings.head(call, WITH_ENTROPY), row)
        return [value.reshape(*batch, 1) for value in label_log_prob_and_entropy(row)]

    log_prob, entropy = _on_token_shards(
        both, *_operands("linear_log_prob_and_entropy", inputs, settings)
    )
    return log_prob[..., 0], entropy[..., 0]
