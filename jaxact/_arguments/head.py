"""The arguments of the fused linear functions."""

from jax.typing import ArrayLike

from jaxact._arguments.arrays import as_floats, as_mask, same_precision
from jaxact._arguments.calls import Settings
from jaxact._arguments.labels import LabelOptions, as_labels
from jaxact._arguments.logits import Rows
from jaxact._arguments.options import SOFT_CAP
from jaxact._dispatch.call import Call, RowFunction
from jaxact._rows.head import Vocabulary
from jaxact._rows.token_shards import Batch
from jaxact_kernels.maths.precision import working_dtype


def head_arguments(
    function: RowFunction,
    settings: Settings,
    hidden: ArrayLike,
    weights: ArrayLike,
    labels: ArrayLike,
    bias: ArrayLike | None,
    where: ArrayLike | None,
    options: LabelOptions,
) -> tuple[Call, Batch]:
    hidden, weights = same_precision(as_floats("hidden", hidden), as_floats("weights", weights))
    label = as_labels(labels, options.ignore_index)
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
    rows = Rows(settings.call(function, len(shape)), shape, dtype)
    vocabulary = Vocabulary(
        weights,
        rows.per_class("bias", None if bias is None else as_floats("bias", bias).astype(dtype)),
        rows.per_class("where", as_mask(where)),
        options.per_class(rows),
    )
    return rows.call, Batch(
        hidden,
        vocabulary,
        label[..., None],
        rows.inverse_temperature(options.temperature),
        rows.row_option(SOFT_CAP, options.soft_cap),
        options.per_row(rows),
    )
