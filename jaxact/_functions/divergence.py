"""`softmax_kl_divergence` and `softmax_js_divergence`."""

from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments.arrays import as_floats, as_mask, same_precision
from jaxact._arguments.calls import Axis, AxisName, Settings, compiled, settings_for
from jaxact._arguments.logits import rows_of
from jaxact._arguments.options import BETA, ONE, SOFT_CAP, TEMPERATURE
from jaxact._dispatch.call import RowFunction
from jaxact._dispatch.settings import Implementation
from jaxact._rows.divergences import Pair, divergence
from jaxact._rows.sharding import on_shards

_KL = RowFunction("softmax_kl_divergence")
_JS = RowFunction("softmax_js_divergence")


def softmax_kl_divergence(
    logits: ArrayLike,
    target_logits: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    temperature: ArrayLike = ONE,
    soft_cap: ArrayLike | None = None,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array:
    """`sum(q * log(q / p))`, for `q = softmax(target_logits)` and `p = softmax(logits)`.

    The result is never negative, and accurate when the two are close. It is
    `+inf` if the target has a class that `logits` rules out, and 0 if the target has no class
    left. `soft_cap` and a positive `temperature` apply to both; for distillation, multiply the
    result by the temperature's square. The other arguments are those of `softmax`.

    Returns:
        One value per row, in at least float32.

    Raises:
        ValueError: If shapes do not fit, or an option is out of range.

    Examples:
        >>> print(jaxact.softmax_kl_divergence(jnp.array([[0.0, 0.0]]), jnp.array([[2.0, 0.0]])))
        [0.328]
    """
    settings = settings_for(logits, axis, implementation, axis_name)
    options = TEMPERATURE.checked(temperature), SOFT_CAP.checked(soft_cap), None
    return _kl(settings, logits, target_logits, where, *options)


def softmax_js_divergence(
    logits: ArrayLike,
    target_logits: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    beta: ArrayLike = 0.5,
    temperature: ArrayLike = ONE,
    soft_cap: ArrayLike | None = None,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array:
    """`beta * KL(q || m) + (1 - beta) * KL(p || m)`, where `m = beta * q + (1 - beta) * p`.

    `p`, `q` and the other arguments are those of `softmax_kl_divergence`. The result is finite,
    never negative, and accurate when the two are close. It is 0 if either has no class left.

    Args:
        beta: Above 0 and below 1; a scalar or one value per row. Near 0 the result tends to
            `beta * KL(q || p)`, and near 1 to `(1 - beta) * KL(p || q)`.

    Returns:
        One value per row, in at least float32.

    Raises:
        ValueError: If shapes do not fit, or an option is out of range.

    Examples:
        >>> first = jnp.array([[0.0, -jnp.inf]])
        >>> print(jaxact.softmax_js_divergence(first, first[:, ::-1]))
        [0.693]
    """
    settings = settings_for(logits, axis, implementation, axis_name)
    options = TEMPERATURE.checked(temperature), SOFT_CAP.checked(soft_cap), BETA.required(beta)
    return _js(settings, logits, target_logits, where, *options)


def _divergence(
    settings: Settings,
    logits: ArrayLike,
    target_logits: ArrayLike,
    where: ArrayLike | None,
    temperature: ArrayLike | None,
    soft_cap: ArrayLike | None,
    beta: ArrayLike | None,
) -> Array:
    x, where = as_floats("logits", logits), as_mask(where)
    x, target_x = same_precision(x, as_floats("target_logits", target_logits, beside=x))
    arrays = {"logits": x, "target_logits": target_x, "where": where}
    rows = rows_of(_KL if beta is None else _JS, settings, arrays)
    model, target = (rows.logits(each, where, temperature, soft_cap) for each in (x, target_x))
    pair = Pair(model, target.x, rows.row_option(BETA, beta))
    return on_shards(divergence, rows.call, pair).squeeze(rows.call.axes)


_kl, _js = compiled(_KL.name)(_divergence), compiled(_JS.name)(_divergence)
