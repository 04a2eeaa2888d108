"""A row operation as the parameter of a primitive: its signature, and its plain formula."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad
from jax.sharding import NamedSharding, PartitionSpec

from jaxact._dispatch.call import Call
from jaxact_kernels.maths.operands import CLASS_OPERANDS, Tile
from jaxact_kernels.maths.precision import narrow
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.xla import kernel as xla
from jaxact_kernels.xla import segments

Spelling = Callable[[RowProgram, Tile, tuple[int, ...]], Tile]


class Slot(NamedTuple):
    """An output, or a linear operand. Neither is ever left broadcast."""

    name: str
    per_class: bool
    dtype: jnp.dtype


@dataclasses.dataclass(frozen=True)
class Operation:
    """`program` on the operands `fixed` and then `linear`; or its transpose in the latter."""

    program: RowProgram
    call: Call
    fixed: tuple[str, ...]
    linear: tuple[Slot, ...]
    results: tuple[Slot, ...]
    transposed: bool = False

    @property
    def is_backward(self) -> bool:
        return bool(self.linear) and not self.transposed

    @property
    def name(self) -> str:
        suffix = " tangent" if self.transposed else " backward" if self.is_backward else ""
        return self.call.function.name + suffix

    @property
    def inputs(self) -> tuple[Slot, ...]:
        return self.results if self.transposed else self.linear

    @property
    def outputs(self) -> tuple[Slot, ...]:
        return self.linear if self.transposed else self.results

    @property
    def names(self) -> tuple[str, ...]:
        return self.fixed + tuple(slot.name for slot in self.inputs)

    def __repr__(self) -> str:
        return self.name  # for printed jaxprs

    def shape(self, operands: Sequence[ShapedArray]) -> tuple[int, ...]:
        """That of a value per class."""
        per_class = [name in CLASS_OPERANDS for name in self.fixed]
        per_class += [slot.per_class for slot in self.inputs]
        plain_rows = dataclasses.replace(self.call, segments=None)
        return jnp.broadcast_shapes(
            *(
                each.shape if has_classes else plain_rows.row_shape(each.shape)
                for each, has_classes in zip(operands, per_class, strict=True)
            )
        )

    def transpose(self) -> "Operation":
        return dataclasses.replace(self, transposed=not self.transposed)

    def types(self, slots: Sequence[Slot], operands: Sequence[ShapedArray]) -> list[ShapedArray]:
        """The type of each slot beside these operands."""
        shape = self.shape(operands)
        shardings = [operand.sharding for operand in operands]
        mesh = max((sharding.mesh for sharding in shardings), key=lambda mesh: not mesh.empty)
        entries = zip(*(sharding.spec for sharding in shardings), strict=True)
        spec = PartitionSpec(*(next(filter(None, entry), None) for entry in entries))
        return [
            operands[0].update(
                shape=shape if slot.per_class else self.call.row_shape(shape),
                dtype=slot.dtype,
                weak_type=False,
                sharding=NamedSharding(mesh, spec),
            )
            for slot in slots
        ]

    def formula(self, *arguments: Array, run: Spelling | None = None) -> list[Array]:
        """The outputs in JAX operations. By default, ordinary autodiff can go through them."""
        types = self.types(self.outputs, [jax.typeof(argument) for argument in arguments])
        if self.transposed:
            fixed, cotangents = arguments[: len(self.fixed)], arguments[len(self.fixed) :]
            zeros = [ad.instantiate_zeros(ad.Zero(each)) for each in types]
            _, pullback = jax.vjp(lambda *linear: self.transpose().formula(*fixed, *linear), *zeros)
            return list(pullback(list(cotangents)))
        count = self.call.segments
        run = run or (functools.partial(segments.run, count=count) if count else xla.run)
        values = run(self.program, dict(zip(self.names, arguments, strict=True)), self.call.axes)
        rounded = jnp.astype if self.linear else narrow
        return [
            broadcast_like(rounded(values[slot.name], slot.dtype), each)
            for slot, each in zip(self.outputs, types, strict=True)
        ]


def broadcast_like(value: Array, like: ShapedArray) -> Array:
    """`value` broadcast to the shape and sharding of `like`."""
    if any(like.sharding.spec):
        return jax.reshard(jnp.broadcast_to(value, like.shape), like.sharding)
    return jnp.broadcast_to(value, like.shape)
