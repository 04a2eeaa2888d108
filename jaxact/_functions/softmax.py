"""`softmax`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxact._arguments.arrays import as_floats, as_mask, is_complex, with_result_dtype
from jaxact._arguments.calls import Axis, AxisName, Settings, compiled, settings_for
from jaxact._arguments.logits import rows_of
from jaxact._arguments.options import ONE, SINK, SoftmaxOptions, softmax_options
from jaxact._dispatch.call import Call, RowFunction
from jaxact._dispatch.primitive import row_operation, vary_alike
from jaxact._dispatch.settings import Implementation
from jaxact._functions.complex import complex_softmax
from jaxact._functions.sigmoid import exact_sigmoid
from jaxact._rows.arithmetic import apply_weight, constant_where
from jaxact._rows.composed import (
    constant_if_greedy,
    from_normalised,
    kept_rows,
    logits_gradients,
    softmax_of,
)
from jaxact._rows.derivatives import Backward, differentiable
from jaxact._rows.records import Logits, as_tile
from jaxact._rows.sharding import on_shards
from jaxact._rows.soft_cap import soft_capped
from jaxact_kernels.maths.logits import VANISHING_GAP, masked
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.precision import emitted_dtype, narrow
from jaxact_kernels.maths.softmax import Softmax, SoftmaxGradient

_SOFTMAX = RowFunction("softmax", may_be_greedy=True)


def softmax(
    x: ArrayLike,
    axis: Axis = -1,
    where: ArrayLike | None = None,
    *,
    temperature: ArrayLike = ONE,
    soft_cap: ArrayLike | None = None,
    sink: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
    axis_name: AxisName = None,
) -> Array:
    """Probabilities from logits: `exp(x / temperature)`, normalised to sum to 1 along `axis`.

    Masked and `-inf` classes get 0, and so does a whole row with no class left. A NaN or `+inf`
    logit makes its row NaN. The backward pass saves the result, and under a cap `x` too.

    Args:
        x: The logits.
        axis: The axis or axes of the classes; None for all.
        where: False removes a class, whatever `x` holds there. Broadcasts against `x`.
        temperature: At least 0; a scalar or one value per row. At 0 a row is greedy: its largest
            logits share the probability, and its gradients are 0.
        soft_cap: Replaces each logit by `soft_cap * tanh(logit / soft_cap)`, before `temperature`.
        sink: One more logit, which takes probability and is not returned; a scalar or one value
            per row. Cap and temperature apply to it too, and `-inf` is no sink.
        dtype: That of the result; by default that of `x`.
        implementation: "auto", "xla", "llvm", "pallas", "interpret_gpu" or "interpret_tpu".
        axis_name: The `shard_map` or `pmap` axis over which the classes are split.

    Returns:
        The probabilities, shaped like `x` and `where` together.

    Raises:
        ValueError: If shapes do not fit, an option is out of range, or the `implementation` cannot
            take the call.
        TypeError: If `where` holds floats, or `dtype` is not a floating one.

    Examples:
        >>> print(jaxact.softmax(jnp.array([5.0, 2.0, -1.0, 3.0])))
        [0.842 0.042 0.002 0.114]
        >>> print(jaxact.softmax(jnp.array([3.0, 2.0, 3.0]), temperature=0))
        [0.5 0.  0.5]
        >>> print(jaxact.softmax(jnp.zeros(3), sink=0.0))
        [0.25 0.25 0.25]
    """
    settings = settings_for(x, axis, implementation, axis_name, dtype)
    return _softmax(settings, x, where, softmax_options(x, temperature, soft_cap, sink))


@compiled(_SOFTMAX.name)
def _softmax(
    settings: Settings, x: ArrayLike, where: ArrayLike | None, options: SoftmaxOptions | None
) -> Array:
    temperature, soft_cap, sink = options or SoftmaxOptions()
    if is_complex(x):
        return complex_softmax(jax.nn.softmax, _SOFTMAX, settings, x, where, temperature)
    (x, dtype), where = with_result_dtype(as_floats("x", x), settings.dtype), as_mask(where)
    rows = rows_of(_SOFTMAX, settings, {"x": x, "where": where})
    logits = rows.logits(x, where, temperature, soft_cap)
    return softmax_of_rows(rows.call, logits, dtype, rows.row_option(SINK, sink))


class _Operands(NamedTuple):
    logits: Logits
    sink: Array | None


class _Probabilities(NamedTuple):
    y: Array
    sink_y: Array | None = None


def softmax_of_rows(
    call: Call, logits: Logits, dtype: DTypeLike, sink: Array | None = None
) -> Array:
    """The softmax of checked operands."""

    def on_shard(call: Call, operands: _Operands) -> Array:
        if call.axis_name:
            return _composed(call, *operands).y
        return _rule((call, emitted_dtype(logits.x.dtype, dtype)), operands).y

    return narrow(on_shards(on_shard, call, _Operands(logits, sink), per_class=True), dtype)


def _forward(static: tuple[Call, jnp.dtype], operands: _Operands) -> _Probabilities:
    (call, dtype), (logits, sink) = static, operands
    program = Softmax(has_sink=sink is not None, dtype=dtype)
    return _Probabilities(**row_operation(program, call, as_tile(logits, sink=sink)))


def _backward(static: tuple[Call, jnp.dtype], step: Backward[_Operands, _Probabilities]) -> Any:
    call, (logits, sink) = static[0], step.operands
    tile = as_tile(logits, where=None, sink=sink, kept=kept_rows(logits), **step.saved._asdict())
    if logits.soft_cap is None:
        del tile["x"]
    linear = as_tile(y_cotangent=step.cotangents.y, sink_y_cotangent=step.cotangents.sink_y)
    program = SoftmaxGradient(has_sink=sink is not None, dtype=logits.x.dtype)
    found = row_operation(program, call, tile, linear)
    of_logits = logits_gradients(
        found["dx"], _composed, call, step.cotangents, step.wanted.logits, logits, sink
    )
    return _Operands(of_logits, found.get("d_sink"))


_rule = differentiable(_forward, _backward)


def _composed(call: Call, logits: Logits, sink: Array | None) -> _Probabilities:
    """The same under ordinary autodiff."""
    if sink is None:
        return _Probabilities(from_normalised(softmax_of, call, logits))
    sink = constant_if_greedy(soft_capped(sink, logits.soft_cap), logits)
    return from_normalised(functools.partial(_beside_sink, sink), call, logits)


def _beside_sink(sink: Array, tile: Tile) -> _Probabilities:
    distance = tile["max"] - sink + jnp.where(sink == jnp.inf, jnp.nan, 0.0)
    log_odds = apply_weight(tile.get("inverse_temperature"), distance) + tile["log_total"]
    log_odds = constant_where(jnp.abs(log_odds) > -VANISHING_GAP, log_odds)
    y, share = vary_alike((softmax_of(tile), exact_sigmoid(log_odds)))
    return _Probabilities(masked(y * share, tile, 0.0), exact_sigmoid(-log_odds))
