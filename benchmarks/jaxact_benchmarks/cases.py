"""One thing to time: a function on one input through one interface; and the grids of them."""

import dataclasses
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxact_benchmarks.functions import FUNCTIONS, HEADLINE

PASSES = ("forward", "backward")  # "backward" is the value and the gradient together
CPU_WIDTHS = (10, 100, 1024, 50257, 131072)


class Inputs(NamedTuple):
    x: Array
    second: Array | None
    where: Array | None
    cotangent: Array | None


@dataclasses.dataclass(frozen=True)
class Case:
    function: str
    shape: tuple[int, ...]
    dtype: str
    direction: str
    axis: int = -1
    masked: bool = False
    vmapped: bool = False

    @property
    def logits_bytes(self) -> int:
        return math.prod(self.shape) * jnp.dtype(self.dtype).itemsize

    @property
    def useful_bytes(self) -> int:
        """Each full-size input read once, and each full-size result written once."""
        function = FUNCTIONS[self.function]
        arrays = 1 + (function.second in ("probabilities", "logits")) + function.per_class
        if self.direction == "backward":
            arrays += 1 + (function.per_class and not function.is_loss)
        return arrays * self.logits_bytes

    def inputs(self) -> Inputs:
        function = FUNCTIONS[self.function]
        rows = tuple(n for axis, n in enumerate(self.shape, -len(self.shape)) if axis != self.axis)
        second = {
            None: lambda: None,
            "labels": lambda: jax.random.randint(jax.random.key(1), rows, 0, self.shape[self.axis]),
            "probabilities": lambda: _random("fractions", 1, self.shape, self.dtype),
            "logits": lambda: _random("logits", 1, self.shape, self.dtype),
        }[function.second]()
        where = None
        if self.masked:
            # Shared by the leading axes, as an attention mask is.
            shape = (1,) * (len(self.shape) - 2) + self.shape[-2:]
            where = jax.random.bernoulli(jax.random.key(2), 0.8, shape).at[..., 0].set(True)
            second = second * 0 if function.second == "labels" else second
        has_cotangent = self.direction == "backward" and function.per_class and not function.is_loss
        cotangent = _random("logits", 3, self.shape, self.dtype) if has_cotangent else None
        return Inputs(_random(function.domain, 0, self.shape, self.dtype), second, where, cotangent)

    def program(self, function: Callable[..., Any], **keywords: Any) -> Callable[[Inputs], Any]:
        """What gets timed, for our function or its peer."""

        def forward(x: Array, second: Array | None, where: Array | None) -> Any:
            rows = {"axis": self.axis, "where": where} if FUNCTIONS[self.function].by_rows else {}
            return function(x, *[second] * (second is not None), **rows, **keywords)

        def run(inputs: Inputs) -> Any:
            mapped = jax.vmap(forward) if self.vmapped else forward
            of_logits = functools.partial(mapped, second=inputs.second, where=inputs.where)
            if self.direction == "forward":
                return of_logits(inputs.x)
            value, pullback = jax.vjp(of_logits, inputs.x)
            ones = jax.tree.map(jnp.ones_like, value)
            given = inputs.cotangent
            return value, pullback(ones if given is None else given.astype(value.dtype))[0]

        return run


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _random(domain: str, seed: int, shape: tuple[int, ...], dtype: str) -> Array:
    if domain == "fractions":
        return jax.random.uniform(jax.random.key(seed), shape, minval=0.01, maxval=0.99).astype(
            dtype
        )
    return (3 * jax.random.normal(jax.random.key(seed), shape)).astype(dtype)


def _product(
    functions: Iterable[str], shapes: Sequence[Any], dtypes: Sequence[str], **fields: Any
) -> list[Case]:
    return [
        Case(function, shape, dtype, direction, **fields)
        for shape, dtype, function, direction in itertools.product(
            shapes, dtypes, functions, PASSES
        )
        if not (function == "hardmax" and direction == "backward")
    ]


def default_elements() -> int:
    """On an accelerator, many times the size of any cache."""
    return 2**22 if jax.default_backend() == "cpu" else 2**28


def random_widths(seed: int, count: int = 6) -> list[int]:
    """From 2 to 262144: one drawn from each of `count` equal stretches of the logarithmic scale."""
    draw = random.Random(seed)
    return [round(2 ** (1 + 17 * (i + draw.random()) / count)) for i in range(count)]


def grid(
    functions: Sequence[str], elements: int, widths: Sequence[int] | None = None, seed: int = 0
) -> list[Case]:
    """Matrices of about `elements` logits at each width, the headline functions first."""
    if widths is None:
        on_cpu = jax.default_backend() == "cpu"
        widths = (
            (*CPU_WIDTHS, *random_widths(seed))
            if on_cpu
            else (131072, 32768, 50257, 262144, 4096, 1024, 16384)
        )
    shapes = [(max(1, elements // width), width) for width in widths]
    groups = [f for f in functions if f in HEADLINE], [f for f in functions if f not in HEADLINE]
    return [case for group in groups for case in _product(group, shapes, ("float32", "bfloat16"))]


def sweep(functions: Sequence[str], elements: int, seed: int) -> list[Case]:
    """What the grid leaves out: masks, other axes, float16, vmap, and odd and random shapes."""
    by_rows = [name for name in functions if FUNCTIONS[name].by_rows]
    draw = random.Random(seed)
    widths = [round(2 ** draw.uniform(2, 17)) for _ in range(2)]
    side = math.isqrt(elements // 16)
    return [
        *_product(by_rows, [(2, 8, side, side)], ["bfloat16"], masked=True),
        *_product(by_rows, [(elements // 2000, 2000)], ["float32"], masked=True),
        *_product(by_rows, [(1000, elements // 1000)], ["float32"], axis=-2),
        *_product(by_rows, [(4, 262144)], ["float32"]),
        *_product(functions, [(elements // 4096, 4096)], ["float16"]),
        *_product(functions, [(16, elements // 16 // 700, 700)], ["float32"], vmapped=True),
        *_product(functions, [(1, 10), *((max(1, elements // w), w) for w in widths)], ["float32"]),
    ]
