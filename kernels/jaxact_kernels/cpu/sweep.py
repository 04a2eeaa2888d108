"""What both ways of walking a panel share: one pass's work on a few vectors, and its sums."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxact_kernels.cpu.builder import Builder, Index, Value, vector_type
from jaxact_kernels.cpu.graph import Node
from jaxact_kernels.cpu.instructions import Known, evaluate, filled
from jaxact_kernels.cpu.panel import Panel, Place
from jaxact_kernels.cpu.steps import COLUMN, Pass, Reduction

Places = Mapping[str, Place]
# A pass's reductions for the vector of rows at `(slot, row)`.
Results = Callable[[Value, Value], Sequence[Value]]
# What a pass needs of the row at an index in every lane, or else of the rows from that index on.
LoadRowValues = Callable[[Value], Known]


def moved(builder: Builder, places: Places, axis: int, count: Index) -> Places:
    return {name: place.moved(builder, axis, count) for name, place in places.items()}


class Spot(NamedTuple):
    """Where one vector of a pass lies, and the sums that it joins."""

    places: Places
    known: Known
    index: Value  # along the last class axis
    sums: Sequence[Value]


def visit(panel: Panel, step: Pass, spots: Sequence[Spot]) -> list[list[Value]]:
    """Does the pass's work at each spot, and returns each one's new sums.

    The spots' instructions are interleaved, because one exponential is a long chain of them.
    """
    builder, walk = panel.builder, panel.walk
    along, lanes = walk.class_lanes is not None, walk.class_lanes or walk.row_lanes
    class_axis = walk.class_axes[-1]
    vector_axis = class_axis if along else walk.row_axis
    here = [moved(builder, spot.places, class_axis, spot.index) for spot in spots]
    copies = [dict(spot.known) for spot in spots]
    for values, spot, at in zip(copies, spots, here, strict=True):
        values.update(zip((each.so_far for each in step.reductions), spot.sums, strict=True))
        for name, node in step.loads.items():
            if node is COLUMN:
                values[node] = panel.columns(spot.index, range(lanes) if along else [0] * lanes)
            else:
                values[node] = as_node(builder, at[name].load(builder, vector_axis, lanes), node)
    updated = [each.updated for each in step.reductions]
    evaluate(builder, [*updated, *step.stores.values()], copies, lanes)
    for values, at in zip(copies, here, strict=True):
        for name, node in step.stores.items():
            at[name].store(builder, values[node])
    return [[values[node] for node in updated] for values in copies]


def over_outer_class_axes(
    panel: Panel, places: Places, body: Callable[[Places, Any], Any], carry: Any, depth: int = 0
) -> Any:
    """`carry = body(places, carry)` at each index of the class axes other than the last."""
    axis, *inner_axes = panel.walk.class_axes[depth:]
    if not inner_axes:
        return body(places, carry)

    def inner(index: Value, carry: Any) -> Any:
        here = moved(panel.builder, places, axis, index)
        return over_outer_class_axes(panel, here, body, carry, depth + 1)

    return panel.builder.loop(0, panel.extents[axis], 1, inner, carry)


def scratch_dtype(dtype: np.dtype) -> np.dtype:
    """Masks are kept as wide as a float32, so that they shuffle and broadcast as cheaply."""
    return np.dtype(np.int32) if dtype.kind == "b" else dtype


def as_scratch(builder: Builder, value: Value, node: Node) -> Value:
    wide = vector_type(scratch_dtype(node.dtype), value.type.count)
    return builder.sext(value, wide) if value.type != wide else value


def as_node(builder: Builder, value: Value, node: Node) -> Value:
    """The inverse of `as_scratch`."""
    if value.type == vector_type(node.dtype, value.type.count):
        return value
    return builder.icmp_signed("<", value, value.type(None))


def identities(step: Pass, lanes: int, totals: bool = False) -> list[Value]:
    return [
        filled(each.identity.astype(total_dtype(each)) if totals else each.identity, lanes)
        for each in step.reductions
    ]


def combine(builder: Builder, reduction: Reduction, total: Value, term: Value) -> Value:
    """A maximum skips a NaN term. A sum may be wider than its term."""
    if reduction.is_sum:
        term = term if term.type == total.type else builder.fpext(term, total.type)
        return builder.fadd(total, term, flags=["nsz"])
    compare = builder.fcmp_ordered if reduction.term.dtype.kind == "f" else builder.icmp_signed
    return builder.select(compare(">", term, total), term, total)


def combine_all(
    builder: Builder, step: Pass, totals: Sequence[Value], terms: Sequence[Value]
) -> list[Value]:
    return [combine(builder, *each) for each in zip(step.reductions, totals, terms, strict=True)]


def total_dtype(reduction: Reduction) -> np.dtype:
    """A long sum is kept in float64, so that its error does not grow with the row."""
    return np.dtype(np.float64) if reduction.is_sum else reduction.term.dtype


def rounded(builder: Builder, reduction: Reduction, total: Value) -> Value:
    narrow = vector_type(reduction.term.dtype, total.type.count)
    return total if total.type == narrow else builder.fptrunc(total, narrow)
