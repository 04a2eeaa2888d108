"""What makes a public elementwise function from a value and its slope."""

import functools
from collections.abc import Callable

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxact._arguments.arrays import as_floats, is_complex
from jaxact._dispatch.call import Call, RowFunction
from jaxact._dispatch.settings import Request
from jaxact._rows.derivatives import Backward, differentiable
from jaxact._rows.sharding import on_shards
from jaxact_kernels.maths.precision import narrow, widen

Elementwise = Callable[[Array], Array]
ELEMENTWISE = Call(RowFunction("elementwise"), (), Request("xla", is_strict=True), ())


def with_slope(
    value: Elementwise, slope: Elementwise, end: Elementwise = lambda x: x
) -> Elementwise:
    """`value` with the derivative `slope`, both computed in the working dtype and rounded once.

    Both passes finish with `end`, which a function that is itself a slope does without.
    """

    def forward(_: None, x: Array) -> Array:
        return end(narrow(value(widen(x)), x.dtype))

    def backward(_: None, step: Backward[Array, Array]) -> Array:
        x = step.operands
        return end((widen(step.cotangents) * slope(widen(x))).astype(x.dtype))

    return functools.partial(differentiable(forward, backward), None)


def compiled_elementwise(
    name: str, real: Elementwise, peer: Callable[..., Array] | None
) -> Callable[[ArrayLike], Array]:
    """`real` under jit. Complex input goes to the `peer`."""

    def body(x: ArrayLike) -> Array:
        if peer and is_complex(x):
            return peer(x)
        return on_shards(lambda _, x: real(x), ELEMENTWISE, as_floats("x", x))

    body.__name__ = name
    return jax.jit(body)
