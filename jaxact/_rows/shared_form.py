"""A function with a second form, which vmap takes when its copies share the first argument.

`jax.custom_batching.custom_vmap` would do this, but it has no reverse mode (to JAX 0.12.2).
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxact._dispatch.primitive import jvp_of_perturbed
from jaxact_kernels.xla.inside_pallas import plain_inside_pallas

Form = Callable[..., Array]

_choice_p = Primitive("jaxact_with_shared_form")


def with_shared_form(usual: Form, shared: Form, first: Any, second: Any) -> Array:
    """`usual(first, second)`, which must equal `shared(first, second)` and close over no array."""
    leaves, structure = jax.tree.flatten((first, second))

    def of_leaves(form: Form) -> Form:
        return lambda *leaves: form(*jax.tree.unflatten(structure, leaves))

    bind = functools.partial(
        _bind, of_leaves(usual), of_leaves(shared), len(jax.tree.leaves(first))
    )
    return plain_inside_pallas(bind, lambda leaves: of_leaves(usual)(*leaves), leaves)


def _bind(usual: Form, shared: Form, count: int, arguments: Sequence[Array]) -> Array:
    jaxpr = jax.make_jaxpr(usual)(*arguments)
    return _choice_p.bind(*arguments, jaxpr=jaxpr, shared=shared, count=count)


def _evaluate(*arguments: Array, jaxpr: ClosedJaxpr, **_: Any) -> Array:
    return jaxpr_as_fun(jaxpr)(*arguments)[0]


def _jvp(arguments: Sequence[Array], tangents: Sequence[Any], **parameters: Any) -> Any:
    return jvp_of_perturbed(functools.partial(_evaluate, **parameters), arguments, tangents)


def _batch(
    _: Any, arguments: Sequence[Array], dims: Sequence[int | None], **parameters: Any
) -> tuple[Array, int | None]:
    if all(dim is None for dim in dims):
        return _choice_p.bind(*arguments, **parameters), None
    shared, count = jax.vmap(parameters["shared"], tuple(dims)), parameters["count"]
    if all(dim is None for dim in dims[:count]):
        return shared(*arguments), 0
    usual = jax.vmap(functools.partial(_evaluate, **parameters), tuple(dims))
    return _bind(usual, shared, count, arguments), 0


_choice_p.def_abstract_eval(lambda *_, jaxpr, **__: jaxpr.out_avals[0])
_choice_p.def_impl(_evaluate)
_choice_p.to_lojax = _evaluate  # type: ignore[method-assign]
mlir.register_lowering(_choice_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_choice_p] = _jvp
batching.fancy_primitive_batchers[_choice_p] = _batch
