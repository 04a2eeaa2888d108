"""A function as one operation, which saves only the arrays that it is given or closes over.

Autodiff would split a plain function into a linear part and a constant one, and keep the
constant part's full-size results for the backward pass. `jax.checkpoint` prevents that too, but
cannot be transposed under `JAX_REMAT3=1` (JAX 0.12.2), and JAX's own `linear_call` has no vmap.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Jaxpr, Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters.partial_eval import dce_jaxpr

from jaxact._dispatch.primitive import jvp_of_perturbed

# Saves a function's inputs in place of its intermediates, and leaves XLA free to share work.
recomputed = functools.partial(jax.checkpoint, prevent_cse=False)

opaque_call_p = Primitive("jaxact_opaque_call")
opaque_call_p.multiple_results = True


def opaque_call(function: Callable[[Any], Any], argument: Any) -> Any:
    """`function(argument)`. It can be transposed if the function is linear in that pytree."""
    closed_over, jaxpr, structure = _traced(function, argument)
    results = _bind(closed_over, jax.tree.leaves(argument), jaxpr, transposed=False)
    return jax.tree.unflatten(structure, results)


def transposed_call(function: Callable[[Any], Any], example: Any, argument: Any) -> Any:
    """The transpose of a linear function of arrays like `example`, applied to `argument`.

    Transposing this gives the function back as it was written. Autodiff's own round trip would
    take longer to trace, and turn its updates in place into copies.
    """
    closed_over, jaxpr, _ = _traced(function, example)
    results = _bind(closed_over, jax.tree.leaves(argument), jaxpr, transposed=True)
    return jax.tree.unflatten(jax.tree.structure(example), results)


def _traced(function: Callable[[Any], Any], argument: Any) -> tuple[list[Array], Jaxpr, Any]:
    """The arrays that it reads, a jaxpr of those and the argument, and its result's structure."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(argument)
    jaxpr, count = traced.jaxpr, len(traced.consts)
    always_kept = [False] * count + [True] * len(jax.tree.leaves(argument))
    jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    jaxpr, is_read = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=always_kept)
    return list(itertools.compress(traced.consts, is_read)), jaxpr, jax.tree.structure(shapes)


def _bind(
    closed_over: Sequence[Array], linear: Sequence[Array], jaxpr: Jaxpr, transposed: bool
) -> Any:
    return opaque_call_p.bind(
        *closed_over, *linear, jaxpr=jaxpr, constants=len(closed_over), transposed=transposed
    )


def _types(*_: Any, jaxpr: Jaxpr, constants: int, transposed: bool) -> list[Any]:
    return [each.aval for each in (jaxpr.invars[constants:] if transposed else jaxpr.outvars)]


def _evaluate(*arguments: Array, jaxpr: Jaxpr, constants: int, transposed: bool) -> list[Array]:
    function = functools.partial(jax.core.eval_jaxpr, jaxpr, (), *arguments[:constants])
    if not transposed:
        return function(*arguments[constants:])
    types = _types(jaxpr=jaxpr, constants=constants, transposed=True)
    return list(jax.linear_transpose(function, *types)(list(arguments[constants:])))


def _jvp(arguments: Sequence[Array], tangents: Sequence[Any], **parameters: Any) -> Any:
    return jvp_of_perturbed(
        recomputed(functools.partial(_evaluate, **parameters)), arguments, tangents
    )


def _transpose(cotangents: Sequence[Any], *arguments: Any, **parameters: Any) -> Any:
    linear = {i: each.aval for i, each in enumerate(arguments) if ad.is_undefined_primal(each)}
    cotangents, constants = list(map(ad.instantiate_zeros, cotangents)), parameters["constants"]

    def function(moved: dict[int, Array]) -> list[Array]:
        return _evaluate(*(moved.get(i, each) for i, each in enumerate(arguments)), **parameters)

    if parameters["transposed"] and min(linear) >= constants:
        results = _bind(arguments[:constants], cotangents, parameters["jaxpr"], transposed=False)
        found = dict(enumerate(results, constants))
    else:
        found = opaque_call(
            lambda each: jax.linear_transpose(function, linear)(each)[0], cotangents
        )
    return [found[i] if i in linear else None for i in range(len(arguments))]


def _batch(
    _: Any, arguments: Sequence[Array], dims: Sequence[int | None], **parameters: Any
) -> tuple[Sequence[Array], list[int | None]]:
    if all(dim is None for dim in dims):
        results = opaque_call_p.bind(*arguments, **parameters)
        return results, [None] * len(results)
    mapped, constants = (
        jax.vmap(functools.partial(_evaluate, **parameters), tuple(dims)),
        parameters["constants"],
    )
    results = opaque_call(lambda rest: mapped(*arguments[:constants], *rest), arguments[constants:])
    return results, [0] * len(results)


opaque_call_p.def_abstract_eval(_types)
opaque_call_p.def_impl(_evaluate)
mlir.register_lowering(opaque_call_p, mlir.lower_fun(_evaluate))
# Under JAX_CUSTOM_JVP3=1 the function holds operations that JAX must expand before it lowers.
opaque_call_p.to_lojax = _evaluate  # type: ignore[method-assign]
ad.primitive_jvps[opaque_call_p] = _jvp
ad.primitive_transposes[opaque_call_p] = _transpose
batching.fancy_primitive_batchers[opaque_call_p] = _batch
