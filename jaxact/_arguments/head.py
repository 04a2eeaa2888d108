"""The arguments of the fused linear functions."""

import numbers
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import Precision, PrecisionLike
from jax.typing import ArrayLike

from jaxact._arguments.arrays import as_floats, as_mask, same_precision, with_rank
from jaxact._arguments.calls import AxisName, Settings, settings_for
from jaxact._arguments.labels import LabelOptions, as_labels
from jaxact._arguments.logits import Rows
from jaxact._arguments.options import SOFT_CAP
from jaxact._dispatch.call import Call, RowFunction
from jaxact._head.records import Head, Vocabulary
from jaxact._head.shards import Batch
from jaxact_kernels.maths.precision import working_dtype

Reduction = Literal["none", "sum", "mean"]
ChunkSize = int | tuple[int, int] | None


class HeadSettings(NamedTuple):
    """A call's static arguments, in a form that jit can hash."""

    rows: Settings
    precision: PrecisionLike
    limits: tuple[int | None, int | None]  # on a tile's tokens and classes
    reduction: Reduction

    def head(self, call: Call) -> Head:
        return Head(call, _in_effect(self.precision), *self.limits)


def head_settings(
    hidden: ArrayLike,
    implementation: str,
    axis_name: AxisName,
    precision: PrecisionLike,
    chunk_size: ChunkSize,
    reduction: Reduction = "none",
) -> HeadSettings:
    if reduction not in get_args(Reduction):
        raise ValueError(f"`reduction` must be 'none', 'sum' or 'mean'; got {reduction!r}.")
    rows = settings_for(hidden, -1, implementation, axis_name)
    return HeadSettings(rows, precision, _limits(chunk_size), reduction)


def _limits(chunk_size: Any) -> tuple[int | None, int | None]:
    if chunk_size is None:
        return None, None
    is_pair = isinstance(chunk_size, tuple | list) and len(chunk_size) == 2
    sizes = chunk_size if is_pair else [chunk_size]
    if not all(isinstance(size, numbers.Integral) and int(size) > 0 for size in sizes):
        raise ValueError(
            "`chunk_size` must be a positive static int, a pair of them for tokens and classes, or "
            f"None; got {chunk_size!r}."
        )
    return int(sizes[0]), int(sizes[1]) if is_pair else None


def _in_effect(precision: PrecisionLike) -> PrecisionLike:
    """`precision`, or else that of `jax.default_matmul_precision`. None if it is the default."""
    traced = jax.make_jaxpr(lambda m: jax.lax.dot(m, m, precision=precision))(jnp.zeros((1, 1)))
    found = traced.eqns[-1].params["precision"]
    return None if found == (Precision.DEFAULT, Precision.DEFAULT) else found


class Projection(NamedTuple):
    """One side's arguments, as the user passed them."""

    hidden: Any
    weights: Any
    bias: Any


def head_batch(
    function: RowFunction,
    settings: HeadSettings,
    projections: dict[str, Projection],
    where: ArrayLike | None,
    options: LabelOptions,
) -> tuple[Rows, Batch]:
    """The operands but the labels. `projections` are keyed by the prefix of their names."""
    matrices = same_precision(
        *(
            as_floats(prefix + name, value)
            for prefix, each in projections.items()
            for name, value in [("hidden", each.hidden), ("weights", each.weights)]
        )
    )
    hidden, weights = tuple(matrices[::2]), tuple(matrices[1::2])
    shapes = list(map(_logits_shape, projections, hidden, weights))
    if shapes[-1] != shapes[0]:
        raise ValueError(
            "The model and the target must have the same tokens and classes; their logits would "
            f"have the shapes {shapes[0]} and {shapes[1]}."
        )
    rows = Rows(
        settings.rows.call(function, len(shapes[0])), shapes[0], working_dtype(hidden[0].dtype)
    )
    biases = tuple(
        None
        if each.bias is None
        else scalar_or_per_class(rows, prefix + "bias", as_floats(prefix + "bias", each.bias))
        for prefix, each in projections.items()
    )
    vocabulary = Vocabulary(
        weights, biases, rows.per_class("where", as_mask(where)), options.per_class(rows)
    )
    return rows, Batch(
        hidden,
        vocabulary,
        options.per_row(rows),
        inverse_temperature=rows.inverse_temperature(options.temperature),
        soft_cap=rows.row_option(SOFT_CAP, options.soft_cap),
    )


def _logits_shape(prefix: str, hidden: Array, weights: Array) -> tuple[int, ...]:
    if weights.ndim != 2 or hidden.shape[-1:] != weights.shape[:1]:
        raise ValueError(
            f"`{prefix}hidden` must have shape (..., features) and `{prefix}weights` (features, "
            f"classes); got {hidden.shape} and {weights.shape}. For tied embeddings, pass "
            "`embedding.T`."
        )
    return (*hidden.shape[:-1], weights.shape[1])


def scalar_or_per_class(rows: Rows, name: str, value: Array) -> Array | None:
    value = value.astype(rows.dtype)
    return rows.per_class(name, value) if value.ndim else with_rank(value, len(rows.shape))


def token_labels(rows: Rows, labels: ArrayLike, ignore_index: ArrayLike | None) -> Array:
    label = as_labels(labels, ignore_index)
    if label.shape != rows.shape[:-1]:
        raise ValueError(
            f"`labels` must have one class index per token, shape {rows.shape[:-1]}; "
            f"got {label.shape}."
        )
    return label[..., None]


def token_positives(rows: Rows, labels: ArrayLike) -> Array:
    positives = as_labels(labels, None)
    if positives.ndim == 0 or positives.shape[:-1] != rows.shape[:-1]:
        raise ValueError(
            f"`labels` must have shape {rows.shape[:-1]} and one more axis, for each token's "
            f"positive classes; got {positives.shape}. For one each, pass `labels[..., None]`."
        )
    return positives
