"""The one primitive that stands for a row operation until its route is known, at lowering."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxact._dispatch.call import Call
from jaxact._dispatch.labels import maps_only_labels, tangents_for_many_labels
from jaxact._dispatch.lowering import lower
from jaxact._dispatch.operation import Operation, Slot, broadcast_like
from jaxact_kernels.maths.operands import CLASS_OPERANDS, Tile, check_declared, main_operand
from jaxact_kernels.maths.precision import widen, working_dtype
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.xla.inside_pallas import plain_inside_pallas

Tree = TypeVar("Tree")

row_operation_p = Primitive("jaxact_row_operation")
row_operation_p.multiple_results = True


def row_operation(program: RowProgram, call: Call, fixed: Tile, linear: Tile | None = None) -> Tile:
    """The outputs of `program`. A backward pass gives its cotangents as `linear`."""
    linear = linear or {}
    operands = fixed | linear
    check_declared(operands)
    working = working_dtype(operands[main_operand(operands)].dtype)
    results = [
        Slot(name, False, jnp.dtype(jnp.int32) if name in program.integer_outputs else working)
        for name in program.row_outputs()
    ]
    results += [Slot(name, True, dtype) for name, dtype in program.class_dtypes(operands).items()]
    slots = [Slot(name, name in CLASS_OPERANDS, value.dtype) for name, value in linear.items()]
    operation = Operation(program, call, tuple(fixed), tuple(slots), tuple(results))
    arguments = vary_alike(list(operands.values()))
    if linear:
        outputs = _bind(operation, arguments)
    else:
        # Widened first, since Pallas has no `reduce_precision` for the formula to widen with.
        outputs = plain_inside_pallas(
            functools.partial(_bind, operation),
            lambda arguments: operation.formula(*map(widen, arguments)),
            arguments,
        )
    return {slot.name: output for slot, output in zip(results, outputs, strict=True)}


def vary_alike(arrays: Tree) -> Tree:
    """Inside `shard_map`, the arrays marked as varying over every axis that any of them does."""

    def varying(array: Array) -> frozenset[Any]:
        return jax.typeof(array).manual_axis_type.varying

    def marked(array: Array) -> Array:
        missing = tuple(sorted(every - varying(array), key=str))
        cast = functools.partial(jax.lax.pcast, axis_name=missing, to="varying")
        if not missing:
            return array
        if array.dtype != jnp.bfloat16 or jax.typeof(array).sharding.mesh.are_all_axes_manual:
            return cast(array)
        # The cast's gradient is a psum. Under a partly manual shard_map, one in bfloat16 aborts
        # XLA's CPU compiler (JAX 0.11.2 to 0.12.1).
        return jax.lax.platform_dependent(
            array, cpu=lambda array: cast(widen(array)).astype(array.dtype), default=cast
        )

    every = frozenset().union(*map(varying, jax.tree.leaves(arrays)))
    return jax.tree.map(marked, arrays)


def _bind(operation: Operation, arguments: Sequence[Array]) -> Sequence[Array]:
    arguments = vary_alike(arguments)
    count = len(operation.fixed)
    types = operation.types(operation.inputs, [jax.typeof(value) for value in arguments])
    linear = map(broadcast_like, arguments[count:], types)
    return row_operation_p.bind(*arguments[:count], *linear, operation=operation)


def _types(*operands: ShapedArray, operation: Operation) -> list[ShapedArray]:
    return operation.types(operation.outputs, operands)


def jvp_of_perturbed(
    function: Callable[..., Any], arguments: Sequence[Array], tangents: Sequence[Any]
) -> tuple[Any, Any]:
    """`jax.jvp`, without the symbolic zeros: as arrays they could meet an infinity."""
    live = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def of_perturbed(moved: dict[int, Array]) -> Any:
        return function(*(moved.get(i, value) for i, value in enumerate(arguments)))

    return jax.jvp(of_perturbed, ({i: arguments[i] for i in live},), (live,))


def _jvp(
    arguments: Sequence[Array], tangents: Sequence[Any], *, operation: Operation
) -> tuple[Sequence[Array], Sequence[Array]]:
    return _bind(operation, arguments), jvp_of_perturbed(operation.formula, arguments, tangents)[1]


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
    mapped = {name for name, dim in zip(operation.names, dims, strict=True) if dim is not None}
    if maps_only_labels(operation, mapped):
        return tangents_for_many_labels(_bind, operation, rows), [0] * len(operation.outputs)
    return _bind(operation, rows), [0] * len(operation.outputs)


row_operation_p.def_abstract_eval(_types)
row_operation_p.def_impl(functools.partial(xla.apply_primitive, row_operation_p))
ad.primitive_jvps[row_operation_p] = _jvp
ad.primitive_transposes[row_operation_p] = _transpose
batching.fancy_primitive_batchers[row_operation_p] = _batch
mlir.register_lowering(row_operation_p, functools.partial(lower, "another platform"))
for _platform in ("cpu", "cuda", "tpu"):
    mlir.register_lowering(row_operation_p, functools.partial(lower, _platform), platform=_platform)
