"""The one primitive that stands for a row operation until its route is known, at lowering."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxact._arguments import Call
from jaxact._lowering import lower
from jaxact._operation import Operation, Slot, spread
from jaxact._sharding import vary_alike
from jaxact_kernels.maths.program import CLASS_OPERANDS, RowProgram, Tile, working_dtype

row_operation_p = Primitive("jaxact_row_operation")
row_operation_p.multiple_results = True


def row_operation(program: RowProgram, call: Call, fixed: Tile, linear: Tile | None = None) -> Tile:
    """The outputs of `program`. A backward pass gives its cotangents as `linear`."""
    linear = linear or {}
    operands = fixed | linear
    working = working_dtype(operands["x" if "x" in operands else "y"].dtype)
    results = [Slot(name, False, working) for name in program.row_outputs()]
    results += [
        Slot(name, True, operands[like].dtype) for name, like in program.class_outputs().items()
    ]
    slots = [Slot(name, name in CLASS_OPERANDS, value.dtype) for name, value in linear.items()]
    operation = Operation(program, call, tuple(fixed), tuple(slots), tuple(results))
    outputs = _bind(operation, list(operands.values()))
    return {slot.name: output for slot, output in zip(results, outputs, strict=True)}


def _bind(operation: Operation, arguments: Sequence[Array]) -> Sequence[Array]:
    arguments = list(vary_alike({str(i): value for i, value in enumerate(arguments)}).values())
    count = len(operation.fixed)
    types = operation.types(operation.inputs, [jax.typeof(value) for value in arguments])
    linear = map(spread, arguments[count:], types)
    return row_operation_p.bind(*arguments[:count], *linear, operation=operation)


def _types(*operands: ShapedArray, operation: Operation) -> list[ShapedArray]:
    return operation.types(operation.outputs, operands)


def _jvp(
    arguments: Sequence[Array], tangents: Sequence[Any], *, operation: Operation
) -> tuple[Sequence[Array], Sequence[Array]]:
    live = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def formula(moved: dict[int, Array]) -> list[Array]:
        return operation.formula(*(moved.get(i, value) for i, value in enumerate(arguments)))

    _, output_tangents = jax.jvp(formula, ({i: arguments[i] for i in live},), (live,))
    return _bind(operation, arguments), output_tangents


def _transpose(
    cotangents: Sequence[Any], *arguments: Any, operation: Operation
) -> list[Array | None]:
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(arguments)
    fixed = arguments[: len(operation.fixed)]
    found = _bind(operation.transpose(), [*fixed, *map(ad.instantiate_zeros, cotangents)])
    return [
        gradient if ad.is_undefined_primal(argument) else None
        for argument, gradient in zip(arguments, [*fixed, *found], strict=True)
    ]


def _batch(
    _: Any, arguments: Sequence[Array], dims: Sequence[int | None], *, operation: Operation
) -> tuple[Sequence[Array], list[int | None]]:
    if all(dim is None for dim in dims):
        return _bind(operation, arguments), [None] * len(operation.outputs)
    rows = [
        value[None] if dim is None else jnp.moveaxis(value, dim, 0)
        for value, dim in zip(arguments, dims, strict=True)
    ]
    return _bind(operation, rows), [0] * len(operation.outputs)


row_operation_p.def_abstract_eval(_types)
row_operation_p.def_impl(functools.partial(xla.apply_primitive, row_operation_p))
ad.primitive_jvps[row_operation_p] = _jvp
ad.primitive_transposes[row_operation_p] = _transpose
batching.fancy_primitive_batchers[row_operation_p] = _batch
mlir.register_lowering(row_operation_p, functools.partial(lower, "another platform"))
for _platform in ("cpu", "cuda", "tpu"):
    mlir.register_lowering(row_operation_p, functools.partial(lower, _platform), platform=_platform)
