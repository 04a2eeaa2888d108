"""Distillation: the divergence between two heads, never holding all the logits of either."""

from typing import Any

from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jaxact._arguments.calls import AxisName, compiled
from jaxact._arguments.head import (
    HeadSettings,
    Projection,
    Reduction,
    head_batch,
    head_settings,
)
from jaxact._arguments.labels import LabelOptions
from jaxact._arguments.options import BETA, ONE, SOFT_CAP, TEMPERATURE, TOKEN_WEIGHTS
from jaxact._dispatch.call import Call, RowFunction
from jaxact._dispatch.settings import Implementation
from jaxact._head.objectives import Objective, projected_losses, projected_total
from jaxact._head.products import AllLogits
from jaxact._head.records import Operands
from jaxact._head.reductions import reduced, weighted
from jaxact._rows.divergences import Pair, divergence
from jaxact._rows.records import Logits
from jaxact._rows.sharding import first_copy

_KL = RowFunction("linear_softmax_kl_divergence", makes_logits=True)
_JS = RowFunction("linear_softmax_js_divergence", makes_logits=True)


def linear_softmax_kl_divergence(
    hidden: ArrayLike,
    weights: ArrayLike,
    target_hidden: ArrayLike,
    target_weights: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    target_bias: ArrayLike | None = None,
    token_weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    temperature: ArrayLike = ONE,
    soft_cap: ArrayLike | None = None,
    precision: PrecisionLike = None,
    chunk_size: int | None = None,
    where: ArrayLike | None = None,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array:
    """`softmax_kl_divergence` of a student's and a teacher's logits, a chunk of tokens at a time.

    Either side may be trained. One that is not differentiated costs no product in the backward
    pass. The other arguments are those of `linear_softmax_cross_entropy`.

    Args:
        hidden: The student's, whose logits are `hidden @ weights + bias`.
        target_hidden: The teacher's, which has its own number of features. Its logits are
            `target_hidden @ target_weights + target_bias`.
        token_weights: A factor on each token's divergence. 0 makes the token padding.
        temperature: Applies to both sides, as does `soft_cap`.
        chunk_size: The most tokens in a chunk, which has all the classes.

    Returns:
        One value per token, or their reduction.

    Raises:
        ValueError: If shapes do not fit, or an option, `reduction` or `chunk_size` is invalid.

    Examples:
        >>> student, teacher = jnp.zeros((1, 3)), jnp.ones((1, 1))
        >>> weights, teacher_weights = jnp.zeros((3, 2)), jnp.array([[2.0, 0.0]])
        >>> print(jaxact.linear_softmax_kl_divergence(student, weights, teacher, teacher_weights))
        [0.328]
    """
    settings = head_settings(hidden, implementation, axis_name, precision, chunk_size, reduction)
    options = _options(temperature, soft_cap, token_weights)
    sides = hidden, weights, bias, target_hidden, target_weights, target_bias
    return _kl((_KL, settings), where, options, None, *sides)


def linear_softmax_js_divergence(
    hidden: ArrayLike,
    weights: ArrayLike,
    target_hidden: ArrayLike,
    target_weights: ArrayLike,
    *,
    beta: ArrayLike = 0.5,
    bias: ArrayLike | None = None,
    target_bias: ArrayLike | None = None,
    token_weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    temperature: ArrayLike = ONE,
    soft_cap: ArrayLike | None = None,
    precision: PrecisionLike = None,
    chunk_size: int | None = None,
    where: ArrayLike | None = None,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array:
    """`softmax_js_divergence` of a student's and a teacher's logits, a chunk of tokens at a time.

    `beta` is that function's, and the other arguments are those of `linear_softmax_kl_divergence`.

    Returns:
        One value per token, or their reduction.

    Raises:
        ValueError: If shapes do not fit, or an option, `reduction` or `chunk_size` is invalid.

    Examples:
        >>> student, teacher = jnp.zeros((1, 3)), jnp.ones((1, 1))
        >>> weights, teacher_weights = jnp.zeros((3, 2)), jnp.array([[2.0, 0.0]])
        >>> print(jaxact.linear_softmax_js_divergence(student, weights, teacher, teacher_weights))
        [0.09]
    """
    settings = head_settings(hidden, implementation, axis_name, precision, chunk_size, reduction)
    options = _options(temperature, soft_cap, token_weights)
    sides = hidden, weights, bias, target_hidden, target_weights, target_bias
    return _js((_JS, settings), where, options, BETA.required(beta), *sides)


def _options(temperature: Any, soft_cap: Any, token_weights: Any) -> LabelOptions:
    return LabelOptions(
        None,
        TEMPERATURE.checked(temperature),
        SOFT_CAP.checked(soft_cap),
        token_weights=TOKEN_WEIGHTS.checked(token_weights),
    )


def _divergence(
    static: tuple[RowFunction, HeadSettings],
    where: ArrayLike | None,
    options: LabelOptions,
    beta: ArrayLike | None,
    *sides: Any,
) -> Array:
    function, settings = static
    if settings.limits[1]:
        raise ValueError(
            f"`chunk_size` must be one number, of tokens: {function.name} needs whole rows."
        )
    projections = {"": Projection(*sides[:3]), "target_": Projection(*sides[3:])}
    rows, batch = head_batch(function, settings, projections, where, options)

    def body(call: Call, operands: Operands) -> tuple[Array, None]:
        def losses(logits: AllLogits, tile: Operands, _: Array) -> tuple[Array, None]:
            tokens, (x, target_x) = tile.tokens, logits
            model = Logits(x, tile.vocabulary.where, tokens.inverse_temperature, tokens.soft_cap)
            return weighted(tokens, divergence(call, Pair(model, target_x, tokens.beta))), None

        objective = Objective(settings.head(call), losses, needs_whole_rows=True)
        if settings.reduction == "none" or call.axis_name:
            return first_copy(projected_losses(objective, operands), call.axis_name), None
        return projected_total(objective, operands)

    batch = batch._replace(beta=rows.row_option(BETA, beta))
    return reduced(body, rows.call, batch, settings.reduction)[0]


_kl, _js = compiled(_KL.name)(_divergence), compiled(_JS.name)(_divergence)
