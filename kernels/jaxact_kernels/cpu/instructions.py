"""From a graph to vector instructions."""

import functools
from collections.abc import Iterable, Sequence

from llvmlite import ir

from jaxact_kernels.cpu import elementary
from jaxact_kernels.cpu.builder import I16, I32, Builder, Value, element_type, vector_type
from jaxact_kernels.cpu.graph import COMPARISONS, Node, in_order

Known = dict[Node, Value]

_INTRINSICS = {"abs": "fabs", "fma": "fmuladd", "copysign": "copysign"}
_ON_INTEGERS = {
    "and": "and_",
    "or": "or_",
    "not": "not_",
    "shift_left": "shl",
    "shift_right_arithmetic": "ashr",
}


def evaluate(builder: Builder, roots: Iterable[Node], copies: Sequence[Known], lanes: int) -> None:
    """Adds the value of each root to each of `copies`, whose instructions are interleaved."""
    for node in in_order(roots, copies[0].__contains__):
        if node in copies[0]:
            continue
        if node.operation in elementary.FUNCTIONS:
            by_table = node.operation == "exp_of_gap" and lanes == len(elementary.EXP_TABLE)
            expand = elementary.FUNCTIONS[node.operation]
            expansion = (elementary.exp_of_gap_by_table if by_table else expand)(*node.operands)
            evaluate(builder, [expansion], copies, lanes)
            for known in copies:
                known[node] = known[expansion]
        else:
            for known in copies:
                operands = [known[each] for each in node.operands]
                known[node] = _instruction(builder, node, operands, lanes)


def value_of(builder: Builder, node: Node, known: Known, lanes: int) -> Value:
    evaluate(builder, [node], [known], lanes)
    return known[node]


@functools.cache
def filled(node: Node, lanes: int) -> Value:
    """A constant in every lane."""
    return vector_type(node.dtype, lanes)([element_type(node.dtype)(node.value)] * lanes)


def _instruction(builder: Builder, node: Node, operands: Sequence[Value], lanes: int) -> Value:
    operation, result = node.operation, vector_type(node.dtype, lanes)
    if node.is_constant:
        return filled(node, lanes)
    on_floats = node.operands[-1].dtype.kind == "f"
    if operation in COMPARISONS:
        floats = builder.fcmp_unordered if operation == "ne" else builder.fcmp_ordered
        return (floats if on_floats else builder.icmp_signed)(COMPARISONS[operation], *operands)
    if operation in _INTRINSICS:
        name = f"llvm.{_INTRINSICS[operation]}.v{lanes}f{8 * node.dtype.itemsize}"
        return builder.call_named(name, result, *operands)
    if operation == "exp_table_entry":
        index = builder.bitcast(*operands, ir.VectorType(I32, lanes))
        table = result(elementary.EXP_TABLE)
        return builder.call_named("llvm.x86.avx512.permvar.sf.512", result, table, index)
    if operation == "scale_by_floor":
        every_lane, usual_rounding = I16(-1), I32(4)
        name = "llvm.x86.avx512.mask.scalef.ps.512"
        return builder.call_named(name, result, *operands, operands[0], every_lane, usual_rounding)
    if operation == "select":
        return builder.select(*operands)
    if operation == "bitcast":
        return builder.bitcast(*operands, result)
    if operation == "convert":
        return _converted(builder, node, operands[0], lanes)
    method = "f" + operation if on_floats else _ON_INTEGERS.get(operation, operation)
    return getattr(builder, method)(*operands)


def _converted(builder: Builder, node: Node, value: Value, lanes: int) -> Value:
    source, target = node.operands[0].dtype, node.dtype
    wider = target.itemsize > source.itemsize
    if source.kind == "f":
        convert = (
            builder.fptosi if target.kind == "i" else builder.fpext if wider else builder.fptrunc
        )
    elif target.kind == "f":
        convert = builder.sitofp
    else:
        convert = builder.zext if wider else builder.trunc
    return convert(value, vector_type(target, lanes))
