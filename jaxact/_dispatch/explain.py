"""`explain`: the routes that a program's row operations take."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jaxact._dispatch.lowering import observer
from jaxact._dispatch.operation import Operation
from jaxact._dispatch.routes import Choice
from jaxact_kernels.maths.operands import main_operand


@dataclasses.dataclass(frozen=True)
class Explanation:
    """One row operation, as `explain` found it.

    Attributes:
        name: The public function, and "backward" or "tangent" for a derivative.
        shape: That of the logits; inside `shard_map` and on an Explicit mesh, of one shard.
        dtype: That of the logits.
        route: "xla", "llvm", "pallas_gpu", "pallas_tpu", "interpret_gpu" or "interpret_tpu".
        reason: Why it takes that route.
    """

    name: str
    shape: tuple[int, ...]
    dtype: jnp.dtype
    route: str
    reason: str

    def __repr__(self) -> str:
        return f"{self.name} {self.dtype}{list(self.shape)}: {self.route}; {self.reason}"


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Explanation]:
    """One record for each row operation in `fn(*args, **kwargs)`: its route here, and why.

    `fn` is traced and lowered, but not run, so `jax.ShapeDtypeStruct` will do for an array. The
    arrays in `fn` and its arguments are traced and all else is static, so either may be an nnx or
    Equinox module, which is left unchanged. For a linen module, pass `module.apply`.

    Returns:
        The records, in the order of the program.

    Raises:
        ValueError: If a call insists on an `implementation` that cannot take it.

    Examples:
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
        shape = operation.shape(operands)
        dtype, route = named[main_operand(named)].dtype, choice.route.name.lower()
        name = f"jaxact_explained_{len(records)}"
        records[name] = Explanation(operation.name, shape, dtype, route, choice.reason)
        return name

    traced = _traced(fn, args, kwargs)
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


def _traced(fn: Callable[..., Any], args: Any, kwargs: Any) -> jax.stages.Traced:
    leaves, structure = jax.tree.flatten((fn, args, kwargs))

    # A new function, because a cached lowering would choose no routes.
    def of_arrays(arrays: dict[int, Any]) -> list[Any]:
        filled = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
        fn, args, kwargs = jax.tree.unflatten(structure, filled)
        # What it writes into its arguments counts too: an nnx step may return nothing.
        return list(filter(_is_array, jax.tree.leaves((fn(*args, **kwargs), fn, args, kwargs))))

    return jax.jit(of_arrays).trace({i: leaf for i, leaf in enumerate(leaves) if _is_array(leaf)})


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic)
