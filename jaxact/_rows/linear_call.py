"""A linear function as one operation, which saves only the arrays that the function closes over.

Autodiff would split a plain function into a linear part and a constant one, and keep the
constant part's full-size results for the backward pass. `jax.checkpoint` prevents that too, but
cannot be transposed under `JAX_REMAT3=1` (JAX 0.12.2), and JAX's own `linear_call` has no vmap.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from jaxact._dispatch.primitive import jvp_of_perturbed

# Saves a function's inputs in place of its intermediates, and leaves XLA free to share work.
recomputed = functools.partial(jax.checkpoint, prevent_cse=False)

linear_call_p = Primitive("jaxact_linear_call")
linear_call_p.multiple_results = True


def linear_call(function: Callable[[Any], Any], argument: Any) -> Any:
    """`function(argument)`, for a function that is linear in that pytree."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(argument)
    closed_over, jaxpr = traced.consts, traced.jaxpr
    jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    arguments = *closed_over, *jax.tree.leaves(argument)
    results = linear_call_p.bind(*arguments, jaxpr=jaxpr, constants=len(closed_over))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _evaluate(*arguments: Array, jaxpr: Jaxpr, constants: int) -> list[Array]:
    return jax.core.eval_jaxpr(jaxpr, (), *arguments)


def _jvp(arguments: Sequence[Array], tangents: Sequence[Any], **parameters: Any) -> Any:
    return jvp_of_perturbed(
        recomputed(functools.partial(_evaluate, **parameters)), arguments, tangents
    )


def _transpose(cotangents: Sequence[Any], *arguments: Any, jaxpr: Jaxpr, constants: int) -> Any:
    linear = {i: each.aval for i, each in enumerate(arguments) if ad.is_undefined_primal(each)}

    def function(moved: dict[int, Array]) -> list[Array]:
        filled = [moved.get(i, each) for i, each in enumerate(arguments)]
        return _evaluate(*filled, jaxpr=jaxpr, constants=constants)

    def transposed(cotangents: list[Array]) -> dict[int, Array]:
        return jax.linear_transpose(function, linear)(cotangents)[0]

    found = linear_call(transposed, list(map(ad.instantiate_zeros, cotangents)))
    return [found.get(i) for i in range(len(arguments))]


def _batch(
    _: Any, arguments: Sequence[Array], dims: Sequence[int | None], *, jaxpr: Jaxpr, constants: int
) -> tuple[Sequence[Array], list[int | None]]:
    if all(dim is None for dim in dims):
        results = linear_call_p.bind(*arguments, jaxpr=jaxpr, constants=constants)
        return results, [None] * len(results)
    mapped = jax.vmap(functools.partial(_evaluate, jaxpr=jaxpr, constants=constants), tuple(dims))
    results = linear_call(lambda rest: mapped(*arguments[:constants], *rest), arguments[constants:])
    return results, [0] * len(results)


linear_call_p.def_abstract_eval(lambda *_, jaxpr, constants: [each.aval for each in jaxpr.outvars])
linear_call_p.def_impl(_evaluate)
mlir.register_lowering(linear_call_p, mlir.lower_fun(_evaluate))
# Under JAX_CUSTOM_JVP3=1 the function holds operations that JAX must expand before it lowers.
linear_call_p.to_lojax = _evaluate  # type: ignore[method-assign]
ad.primitive_jvps[linear_call_p] = _jvp
ad.primitive_transposes[linear_call_p] = _transpose
batching.fancy_primitive_batchers[linear_call_p] = _batch
