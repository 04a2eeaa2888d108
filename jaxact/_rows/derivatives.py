"""A hand-written backward pass as a `custom_vjp` that keeps forward mode and higher orders."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxact._dispatch.primitive import vary_alike
from jaxact._rows.opaque_call import recomputed, transposed_call
from jaxact_kernels.maths.precision import widen

Static = TypeVar("Static")
Operands = TypeVar("Operands")
Outputs = TypeVar("Outputs")


@dataclasses.dataclass(frozen=True)
class Backward(Generic[Operands, Outputs]):
    """What a backward pass is given. Only the arrays that it reads are kept in memory."""

    operands: Operands
    saved: Any  # the outputs, unless the rule has a `saving` pass
    cotangents: Outputs
    wanted: Any  # like the operands, with True for those being differentiated

    @property
    def no_gradients(self) -> Any:
        """Like the operands, with None for each: a result to fill in."""
        return jax.tree.map(lambda _: None, self.operands)


def differentiable(
    forward: Callable[[Static, Operands], Outputs],
    backward: Callable[[Static, Backward[Operands, Outputs]], Any],
    saving: Callable[[Static, Operands, Any], tuple[Outputs, Any]] | None = None,
    has_aux: bool = False,
) -> Callable[[Static, Operands], Outputs]:
    """`forward`, differentiated by `backward`; forward mode is the transpose of that.

    `backward` returns a pytree like the operands. A gradient may be None for zero, and may come
    at the broadcast shape and in the working dtype. `saving`, if given, replaces `forward` under
    differentiation, and also returns what to save. With `has_aux`, the outputs are a pair whose
    second part has no derivative.

    A hand-written pass may hold no collective: its gradient would be wrong without `check_vma`. And
    under vmap a tangent is mapped if any operand is, and JAX needs its output to match, so an
    output that ignores an operand goes through `mapped_like`.
    """

    def function(static: Static, operands: Operands) -> Outputs:
        @jax.custom_jvp
        def with_rule(operands: Operands) -> Outputs:
            return forward(static, operands)

        @functools.partial(with_rule.defjvp, symbolic_zeros=True)
        def rule(primals: tuple[Operands], tangents: tuple[Any]) -> tuple[Any, Any]:
            # Only perturbed operands: a tangent of zeros could meet an infinity.
            wanted = jax.tree.map(_is_perturbed, tangents[0])
            moved, fixed = split(primals[0], wanted)

            def with_aux(moved: Any) -> Any:
                outputs = reverse(wanted)(moved, fixed)
                return outputs if has_aux else (outputs, None)

            outputs, pullback, aux = jax.vjp(with_aux, moved, has_aux=True)
            pushed = transposed_call(pullback, outputs, split(tangents[0], wanted)[0])
            if not has_aux:
                return outputs, pushed
            return (outputs, aux), (pushed, zero_from_primal(aux, symbolic_zeros=True))

        def reverse(wanted: Any) -> Callable[[Any, Any], Outputs]:
            def save(moved: Any, fixed: Any) -> tuple[Outputs, tuple[Operands, Any]]:
                operands = join(moved, fixed)
                if saving:
                    outputs, saved = saving(static, operands, wanted)
                else:
                    # The function with its rule, so that higher orders use that too.
                    outputs = saved = _kept_through_scan(with_rule)(operands)
                return outputs, (operands, saved)

            def pull_back(residuals: tuple[Operands, Any], cotangents: Outputs) -> tuple[Any, None]:
                found = backward(static, Backward(*residuals, cotangents, wanted))
                return jax.tree.map(_like_operand, residuals[0], wanted, found), None

            with_backward = jax.custom_vjp(lambda moved, fixed: forward(static, join(moved, fixed)))
            with_backward.defvjp(save, pull_back)
            return with_backward

        return with_rule(vary_alike(operands))

    return function


def mapped_like(tree: Any, condition: Array) -> Any:
    """The same values, which vmap maps whenever it maps `condition`."""
    return jax.tree.map(lambda value: jnp.where(condition, value, value), tree)


def _kept_through_scan(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Before JAX 0.12, differentiating a scan strips each `custom_jvp` outside a checkpoint."""
    return recomputed(function) if jax.__version_info__ < (0, 12) else function


def _is_perturbed(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def split(tree: Any, chosen: Any) -> tuple[Any, Any]:
    """The chosen leaves, and the others, each in the tree's shape with None in the gaps."""
    return (
        jax.tree.map(lambda leaf, is_chosen: leaf if is_chosen else None, tree, chosen),
        jax.tree.map(lambda leaf, is_chosen: None if is_chosen else leaf, tree, chosen),
    )


def join(first: Any, second: Any) -> Any:
    """The inverse of `split`."""
    return jax.tree.map(
        lambda one, other: other if one is None else one, first, second, is_leaf=lambda x: x is None
    )


def _like_operand(operand: Array, is_wanted: bool, gradient: Array | None) -> Array | None:
    """`gradient` summed over the axes along which `operand` was broadcast, and rounded once."""
    if gradient is None or not is_wanted:
        return None
    axes = [axis for axis in range(operand.ndim) if operand.shape[axis] != gradient.shape[axis]]
    if axes:
        gradient = jnp.sum(widen(gradient), axes, keepdims=True)
    return gradient.astype(operand.dtype)
