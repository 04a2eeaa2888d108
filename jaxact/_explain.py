"""`explain`: the routes that a program's row operations take."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxact._lowering import observer
from jaxact._operation import Operation
from jaxact._primitive import row_operation_p
from jaxact._routes import Route


@dataclasses.dataclass(frozen=True)
class Explanation:
    """One row operation. Inside `shard_map`, and on an Explicit mesh, its shape is one shard's."""

    name: str
    shape: tuple[int, ...]
    dtype: jnp.dtype
    route: str
    reason: str

    def __repr__(self) -> str:
        return f"{self.name} {self.dtype}{list(self.shape)}: {self.route}; {self.reason}"


def explain(fn: Callable[..., Any], *args: Any) -> list[Explanation]:
    """One record for each row operation in `fn(*args)`: its route on this device, and why.

    `fn` is traced and lowered as by `jax.jit`, but not run, so `jax.ShapeDtypeStruct` will do for
    an argument. A route is "xla", "pallas_gpu", "pallas_tpu", "interpret_gpu" or "interpret_tpu".

    >>> def loss(x):
    ...     return jaxact.logsumexp(x, implementation="xla")
    >>> for record in jaxact.explain(jax.grad(loss), jnp.zeros((4, 10))):
    ...     print(record)
    logsumexp float32[4, 10]: xla; requested
    logsumexp backward float32[4, 10]: xla; requested
    """
    records: dict[Hashable, Explanation] = {}

    def record(operation: Operation, operands: Sequence[ShapedArray], route: Route) -> None:
        shape = jnp.broadcast_shapes(*(operand.shape for operand in operands))
        dtype = operands[operation.names.index("x" if "x" in operation.names else "y")].dtype
        records[operation, *operands] = Explanation(operation.name, shape, dtype, *route)

    # A new function, because a cached lowering would choose no routes.
    traced = jax.jit(lambda *args: fn(*args)).trace(*args)
    token = observer.set(record)
    try:
        traced.lower()
    finally:
        observer.reset(token)
    # Lowering meets each distinct operation once; the jaxpr has their order and their repeats.
    keys = [
        (equation.params["operation"], *(operand.aval for operand in equation.invars))
        for equation in _row_operations(traced.jaxpr.jaxpr)
    ]
    return [records[key] for key in keys if key in records]


def _row_operations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        if equation.primitive is row_operation_p:
            yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _row_operations(inner)
