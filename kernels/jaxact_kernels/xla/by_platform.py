"""Elementwise primitives, for steps whose spelling depends on the platform."""

import functools
from collections.abc import Callable
from typing import Any

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla

lowering_of = functools.partial(mlir.lower_fun, multiple_results=False)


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
