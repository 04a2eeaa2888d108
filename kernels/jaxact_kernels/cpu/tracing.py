"""From an elementwise JAX function to a graph, by way of its jaxpr."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, Literal, Primitive

from jaxact_kernels.cpu import elementary
from jaxact_kernels.cpu.graph import (
    COMPARISONS,
    Node,
    apply,
    at_least,
    at_most,
    constant,
    is_nan,
    provided,
    where,
)

# Stands in a jaxpr for `RowProgram.exp`, whose argument is never positive. It is never run.
exp_of_gap_p = Primitive("exp_of_gap")
exp_of_gap_p.def_abstract_eval(lambda x: x)
_expm1_of_gap_p = Primitive("expm1_of_gap")
_expm1_of_gap_p.def_abstract_eval(lambda x: x)


def expm1_of_gap(x: Any, _: Any) -> Any:
    """The same for `RowProgram.expm1`."""
    return _expm1_of_gap_p.bind(x)


def row_maximum(dtype: Any) -> Node:
    """The largest peak of a row. The kernel's maximum skips NaN, which the terms then meet."""
    return provided("reduced max", dtype, per_class=False)


def _keeping_nan(bounded: Callable[[Node, Node], Node], x: Node, bound: Node) -> Node:
    never_nan = bound.is_constant or bound is row_maximum(bound.dtype)
    return bounded(x, bound) if never_nan else where(is_nan(bound), bound, bounded(x, bound))


_ARITHMETIC = ("add", "sub", "mul", "div", "neg", "abs", "and", "or", "not")
_RULES: dict[str, Callable[..., Node]] = {
    name: functools.partial(apply, name)
    for name in (*_ARITHMETIC, *COMPARISONS, *elementary.FUNCTIONS)
} | {
    "max": functools.partial(_keeping_nan, at_least),
    "min": functools.partial(_keeping_nan, at_most),
    "select_n": lambda condition, if_false, if_true: where(condition, if_true, if_false),
}


def trace(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, with nodes in place of the arrays that it takes and returns."""
    scalars = jax.tree.map(lambda node: jax.ShapeDtypeStruct((), node.dtype), arguments)
    traced, results = jax.make_jaxpr(function, return_shape=True)(*scalars)
    nodes = _interpret(traced.jaxpr, jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(results), nodes)


def _interpret(jaxpr: Jaxpr, arguments: Sequence[Node]) -> list[Node]:
    nodes = dict(zip(jaxpr.invars, arguments, strict=True))

    def read(atom: Any) -> Node:
        dtype = atom.aval.dtype
        return constant(atom.val, dtype) if isinstance(atom, Literal) else nodes[atom]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, [read(atom) for atom in equation.invars]
        if name == "jit":
            results = _interpret(equation.params["jaxpr"].jaxpr, operands)
        elif name == "convert_element_type":
            results = [operands[0].astype(equation.params["new_dtype"])]
        elif name == "bitcast_convert_type":
            results = [operands[0].view(equation.params["new_dtype"])]
        else:
            results = [_RULES[name](*operands)]
        nodes.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]
