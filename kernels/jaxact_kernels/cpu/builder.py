"""LLVM's instruction builder, with loops, and with loads and stores that take NumPy dtypes."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from llvmlite import ir

from jaxact_kernels.cpu.processor import Processor

Value = Any  # llvmlite has no type annotations
Index = Value | int

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
VOID, POINTER = ir.VoidType(), I8.as_pointer()
_FLOATS = {2: ir.HalfType(), 4: ir.FloatType(), 8: ir.DoubleType()}


def element_type(dtype: np.dtype) -> Any:
    if dtype.kind == "f":
        return _FLOATS[dtype.itemsize]
    return I1 if dtype.kind == "b" else ir.IntType(8 * dtype.itemsize)


@functools.cache
def vector_type(dtype: np.dtype, lanes: int) -> Any:
    return ir.VectorType(element_type(dtype), lanes)


def integers(numbers: Iterable[int]) -> Value:
    """A constant vector of int32."""
    return _integers(*numbers)


@functools.cache  # llvmlite is slow to make and to format a constant
def _integers(*numbers: int) -> Value:
    return ir.VectorType(I32, len(numbers))(list(numbers))


def as_index(index: Index) -> Value:
    return I64(index) if isinstance(index, int) else index


class Builder(ir.IRBuilder):
    """Writes the body of a new function."""

    def __init__(self, module: Any, name: str, signature: Any, processor: Processor) -> None:
        function = ir.Function(module, signature, name)
        function.attributes.add("nounwind")
        super().__init__(function.append_basic_block())
        self.processor = processor

    def call_named(self, name: str, result: Any, *arguments: Value) -> Value:
        """Calls an intrinsic, or a function of the C library."""
        signature = ir.FunctionType(result, [each.type for each in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(function, arguments)

    def loop(
        self, start: Index, stop: Index, step: Index, body: Callable[..., Any], carry: Any = None
    ) -> Any:
        """`body(index)` over the range; or with a pytree, `carry = body(index, carry)`."""
        start, stop, step = map(as_index, (start, stop, step))
        before, inside, after = self.block, self.append_basic_block(), self.append_basic_block()
        self.cbranch(self.icmp_signed("<", start, stop), inside, after)

        self.position_at_end(inside)
        first, structure = jax.tree.flatten(carry)
        index, *carried = [self.phi(each.type) for each in (start, *first)]
        arguments = () if carry is None else (jax.tree.unflatten(structure, carried),)
        updated = jax.tree.leaves(body(index, *arguments))
        following, last = self.add(index, step, flags=["nsw"]), self.block
        self.cbranch(self.icmp_signed("<", following, stop), inside, after)

        self.position_at_end(after)
        results = [self.phi(each.type) for each in first]
        for phi, initial, later in zip(
            (index, *carried, *results),
            (start, *first, *first),
            (following, *updated, *updated),
            strict=True,
        ):
            phi.add_incoming(initial, before)
            phi.add_incoming(later, last)
        return jax.tree.unflatten(structure, results)

    def least(self, left: Index, right: Index) -> Value:
        left, right = as_index(left), as_index(right)
        return self.select(self.icmp_signed("<", left, right), left, right)

    def offset(self, pointer: Value, count: Index, stride: Index = 1) -> Value:
        """The address `count * stride` bytes on."""
        return self.gep(pointer, [self.mul(as_index(count), as_index(stride))])

    def typed(self, pointer: Value, pointee: Any) -> Value:
        # Typed pointers, which later LLVMs still read, are all that llvmlite 0.44 takes.
        return self.bitcast(pointer, pointee.as_pointer())

    def read(self, pointer: Value, pointee: Any) -> Value:
        return self.load(self.typed(pointer, pointee), align=1)

    def write(self, pointer: Value, value: Value) -> None:
        self.store(value, self.typed(pointer, value.type), align=1)

    def prefetch(self, pointer: Value, locality: int = 3) -> None:
        """A hint, which may point anywhere: it never faults."""
        self.call_named("llvm.prefetch.p0i8", VOID, pointer, I32(0), I32(locality), I32(1))

    def shuffle(self, left: Value, right: Value, picks: Sequence[int]) -> Value:
        return self.shuffle_vector(left, right, integers(picks))

    def splat(self, scalar: Value, lanes: int) -> Value:
        empty = ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined)
        single = self.insert_element(empty, scalar, I32(0))
        return self.shuffle(single, single, [0] * lanes)
