"""A hand-written backward pass as a `custom_vjp` that keeps forward mode and higher orders."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxact._sharding import vary_alike
from jaxact_kernels.maths.program import Tile, widen

Static = TypeVar("Static")

# Saves a function's inputs in place of its intermediates, and leaves XLA free to share work.
recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


class Backward(NamedTuple):
    """What a backward pass is given. Only the arrays that it reads are kept in memory."""

    operands: Tile
    saved: Tile  # the outputs, unless the rule has a `saving` pass
    cotangents: Tile
    wanted: frozenset[str]  # the operands being differentiated


def differentiable(
    forward: Callable[[Static, Tile], Tile],
    backward: Callable[[Static, Backward], Tile],
    saving: Callable[[Static, Tile, frozenset[str]], tuple[Tile, Tile]] | None = None,
) -> Callable[[Static, Tile], Tile]:
    """`forward`, differentiated by `backward`; forward mode is the transpose of that.

    Gradients may come at the broadcast shape and in the working dtype; a missing one is zero.
    `saving`, if given, replaces `forward` under differentiation, and also returns what to save.
    Neither pass may hold a collective: its gradient would be wrong without `check_vma`.
    """

    def function(static: Static, operands: Tile) -> Tile:
        @jax.custom_vjp
        def reverse(moved: Tile, fixed: Tile) -> Tile:
            return forward(static, moved | fixed)

        def save(moved: Tile, fixed: Tile) -> tuple[Tile, tuple[Tile, Tile, Tile]]:
            if saving:
                outputs, saved = saving(static, moved | fixed, frozenset(moved))
            else:
                # The whole function, so that higher orders use the rule too.
                outputs = saved = function(static, moved | fixed)
            return outputs, (moved, fixed, saved)

        def pull_back(residuals: tuple[Tile, Tile, Tile], cotangents: Tile) -> tuple[Any, None]:
            moved, fixed, saved = residuals

            @recomputed
            def gradients(cotangents: Tile) -> Tile:
                found = backward(
                    static, Backward(moved | fixed, saved, cotangents, frozenset(moved))
                )
                return {name: _like(moved[name], found[name]) for name in moved if name in found}

            return dict.fromkeys(moved) | gradients(cotangents), None

        reverse.defvjp(save, pull_back)
        inner = _with_tangents_of(reverse, functools.partial(forward, static))
        # Twice, because before JAX 0.12 differentiating a scan strips the outermost rule.
        return _with_tangents_of(reverse, recomputed(inner))(vary_alike(operands))

    return function


def _with_tangents_of(
    reverse: Callable[[Tile, Tile], Tile], primal: Callable[[Tile], Tile]
) -> Callable[[Tile], Tile]:
    def rule(primals: tuple[Tile], tangents: tuple[Tile]) -> tuple[Tile, Tile]:
        # Only perturbed operands: a tangent of zeros could meet an infinity.
        live = {
            name: tangent
            for name, tangent in tangents[0].items()
            if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
        }
        moved = {name: primals[0][name] for name in live}
        fixed = {name: value for name, value in primals[0].items() if name not in live}
        outputs, pullback = jax.vjp(lambda moved: reverse(moved, fixed), moved)
        return outputs, jax.linear_transpose(pullback, outputs)((live,))[0]

    function = jax.custom_jvp(lambda operands: primal(operands))
    function.defjvp(rule, symbolic_zeros=True)
    return function


def _like(operand: Array, gradient: Array) -> Array:
    """`gradient` summed over the axes along which `operand` was broadcast, and rounded once."""
    axes = [axis for axis in range(operand.ndim) if operand.shape[axis] != gradient.shape[axis]]
    if axes:
        gradient = jnp.sum(widen(gradient), axes, keepdims=True)
    return gradient.astype(operand.dtype)


def frozen_where(condition: Array, value: Array) -> Array:
    """`value`, with no derivative where `condition` holds."""
    return jnp.where(condition, jax.lax.stop_gradient(value), value)


def times(weight: Array, value: Array) -> Array:
    """`weight * value`, where no weight on an infinite value gives zero."""
    infinite = jnp.isinf(value)
    return frozen_where(infinite, weight) * jnp.where(infinite & (weight == 0.0), 0.0, value)
