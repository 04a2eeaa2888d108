"""Elementwise primitives, for steps whose spelling depends on the platform."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla

lowering_of = functools.partial(mlir.lower_fun, multiple_results=False)


def is_large(x: Any) -> bool:
    """Whether a series of our own is worth it on a CPU.

    It takes longer to compile. And JAX counts its steps, and hands a call with over a thousand to
    another thread, which takes several times as long as a small call itself.
    """
    return not jax.export.is_symbolic_dim(x.size) and x.size >= 2**12


def elementwise_primitive(name: str, elsewhere: Callable[..., Array], **rules: Any) -> Primitive:
    """A primitive with a lowering rule for each platform named. It has no derivative yet."""
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda x, **_: x)
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, lowering_of(elsewhere))
    for platform, rule in rules.items():
        mlir.register_lowering(primitive, rule, platform=platform)
    return primitive
