"""`explain`: the routes that a program's row operations take."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jaxact._dispatch.lowering import observer
from jaxact._dispatch.operation import Operation
from jaxact._dispatch.routes import Choice
from jaxact_kernels.maths.operands import main_operand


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
    an argument. A route is "xla", "llvm", "pallas_gpu", "pallas_tpu", "interpret_gpu" or
    "interpret_tpu".

    >>> def loss(x):
    ...     return jaxact.logsumexp(x, implementation="xla")
    >>> for record in jaxact.explain(jax.grad(loss), jnp.zeros((4, 10))):
    ...     print(record)
    logsumexp float32[4, 10]: xla; requested
    logsumexp backward float32[4, 10]: xla; requested
    """
    records: dict[str, Explanation] = {}

    def record(operation: Operation, operands: Sequence[ShapedArray], choice: Choice) -> str:
        named: Any = dict(zip(operation.names, operands, strict=True))
        shape = jnp.broadcast_shapes(*(operand.shape for operand in operands))
        dtype, route = named[main_operand(named)].dtype, choice.route.name.lower()
        name = f"jaxact_explained_{len(records)}"
        records[name] = Explanation(operation.name, shape, dtype, route, choice.reason)
        return name

    # A new function, because a cached lowering would choose no routes.
    traced = jax.jit(lambda *args: fn(*args)).trace(*args)
    token = observer.set(record)
    try:
        module = traced.lower().as_text()
    finally:
        observer.reset(token)

    # Lowering meets each distinct operation once; the module has their order and their repeats.
    functions = [
        re.findall(r"@([\w.$]+|\"[^\"]*\")\(", text) for text in module.split("func.func")[1:]
    ]
    callees = {name: called for name, *called in functions}

    def reached_from(name: str) -> Iterator[Explanation]:
        if name in records:
            yield records[name]
        for callee in callees.get(name, ()):
            yield from reached_from(callee)

    return list(reached_from("main"))
