"""Elementwise expressions, in which equal subexpressions are the same object.

That identity shows what two steps of a program share, and what is the same for a whole row.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

BOOL = np.dtype(bool)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An operation on other nodes, a "constant", or an "input" that the kernel provides."""

    operation: str
    dtype: np.dtype
    operands: tuple["Node", ...]
    detail: Any  # a constant's bytes, or an input's name
    per_class: bool  # whether it can differ along a row

    @property
    def is_constant(self) -> bool:
        return self.operation == "constant"

    @property
    def value(self) -> Any:
        return np.frombuffer(self.detail, self.dtype)[0].item()

    def __add__(self, other: "Operand") -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return apply("sub", self, other)

    def __mul__(self, other: "Operand") -> "Node":
        return apply("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return apply("div", self, other)

    def __and__(self, other: "Operand") -> "Node":
        return apply("and", self, other)

    def __or__(self, other: "Operand") -> "Node":
        return apply("or", self, other)

    def __lshift__(self, other: "Operand") -> "Node":
        return apply("shift_left", self, other)

    def __rshift__(self, other: "Operand") -> "Node":
        return apply("shift_right_arithmetic", self, other)

    def __lt__(self, other: "Operand") -> "Node":
        return apply("lt", self, other)

    def __gt__(self, other: "Operand") -> "Node":
        return apply("gt", self, other)

    def __neg__(self) -> "Node":
        return apply("neg", self)

    def __abs__(self) -> "Node":
        return apply("abs", self)

    __radd__, __rmul__ = __add__, __mul__

    def astype(self, dtype: DTypeLike) -> "Node":
        if self.is_constant:
            return constant(self.value, dtype)
        if self.dtype == dtype:
            return self
        if self.dtype == BOOL:
            return where(self, 1, constant(0, dtype))
        return apply("convert", self, dtype=dtype)

    def view(self, dtype: DTypeLike) -> "Node":
        if self.operation == "bitcast" and self.operands[0].dtype == dtype:
            return self.operands[0]
        return apply("bitcast", self, dtype=dtype)


Operand = Node | float
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

_unique = functools.cache(Node)


def constant(value: Any, dtype: DTypeLike) -> Node:
    return _unique("constant", np.dtype(dtype), (), np.array(value, dtype).tobytes(), False)


def provided(name: str, dtype: DTypeLike, per_class: bool) -> Node:
    return _unique("input", np.dtype(dtype), (), name, per_class)


def apply(operation: str, *operands: Operand, dtype: DTypeLike | None = None) -> Node:
    """The node for `operation`. Python numbers take the dtype of the last node among them."""
    common = [each for each in operands if isinstance(each, Node)][-1].dtype
    nodes = tuple(each if isinstance(each, Node) else constant(each, common) for each in operands)
    # Only Horner's rule is fused. Elsewhere a product may have to round as it did in another step.
    if operation == "add" and nodes[0].operation == "mul" and nodes[1].is_constant:
        return apply("fma", *nodes[0].operands, nodes[1])
    result = BOOL if operation in COMPARISONS else common if dtype is None else np.dtype(dtype)
    return _unique(operation, result, nodes, None, any(each.per_class for each in nodes))


def where(condition: Node, if_true: Operand, if_false: Operand) -> Node:
    return apply("select", condition, if_true, if_false)


def is_nan(x: Node) -> Node:
    return apply("ne", x, x)


def at_least(x: Node, floor: Operand) -> Node:
    """The maximum in one instruction, which keeps a NaN in `x` but not one in `floor`."""
    return where(x < floor, floor, x)


def at_most(x: Node, ceiling: Operand) -> Node:
    return where(x > ceiling, ceiling, x)


def in_order(
    roots: Iterable[Node], is_known: Callable[[Node], bool] = lambda _: False
) -> list[Node]:
    """The nodes behind `roots`, operands first, without looking behind those that are known."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in found:
            for operand in () if is_known(node) else node.operands:
                visit(operand)
            found[node] = None

    for root in roots:
        visit(root)
    return list(found)
