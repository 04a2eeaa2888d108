"""A pass with a lane for each row: for classes that are not last, and for transposed short rows."""

import functools
import itertools
from collections.abc import Sequence

from jaxact_kernels.cpu import storage, sweep
from jaxact_kernels.cpu.builder import I64, Index, Value
from jaxact_kernels.cpu.graph import Node
from jaxact_kernels.cpu.panel import Panel, Place, Scratch
from jaxact_kernels.cpu.plan import SUM_STEPS
from jaxact_kernels.cpu.shuffles import to_columns, to_rows
from jaxact_kernels.cpu.steps import Pass
from jaxact_kernels.cpu.sweep import LoadRowValues, Places, Results, Spot


def sweep_across(
    panel: Panel,
    scratch: Scratch,
    step: Pass,
    places: Places,
    row_values: LoadRowValues,
    ahead: Places,
) -> Results:
    builder, walk = panel.builder, panel.walk
    lanes, extent = walk.row_lanes, panel.extents[walk.class_axes[-1]]
    together = min(step.unroll, walk.row_vectors)
    in_blocks = not walk.transposed_width
    totals = [
        scratch.per_row(sweep.total_dtype(each) if walk.is_long else each.term.dtype)
        for each in step.reductions
    ]

    def load_totals(slot: Value) -> list[Value]:
        places = (each.moved(builder, walk.row_axis, slot) for each in totals)
        return [place.load(builder, walk.row_axis, lanes) for place in places]

    def store_totals(slot: Value, values: Sequence[Value]) -> None:
        for place, value in zip(totals, values, strict=True):
            place.moved(builder, walk.row_axis, slot).store(builder, value)

    def add_classes(places: Places, start: Index, stop: Index, slot: Value, row: Value) -> None:
        offsets = [I64(k * lanes) for k in range(together)]
        slots, rows = ([builder.add(first, k) for k in offsets] for first in (slot, row))
        starts = [
            (sweep.moved(builder, places, walk.row_axis, row), row_values(row)) for row in rows
        ]

        def add_class(index: Value, sums: Sequence[Sequence[Value]]) -> list[list[Value]]:
            for (here, _), name in itertools.product(starts, ahead):
                builder.prefetch(_share_of(panel, here[name], index))
            return sweep.visit(
                panel,
                step,
                [Spot(*each, index, own) for each, own in zip(starts, sums, strict=True)],
            )

        found = builder.loop(start, stop, 1, add_class, [sweep.identities(step, lanes)] * together)
        for slot, sums in zip(slots, found, strict=True):
            if in_blocks:
                sums = sweep.combine_all(builder, step, load_totals(slot), sums)
            store_totals(slot, sums)

    def add_blocks(places: Places, _: tuple[()]) -> None:
        def add_block(start: Value) -> None:
            stop = builder.least(builder.add(start, I64(SUM_STEPS)), extent)
            panel.for_each_row_vector(
                functools.partial(add_classes, places, start, stop), together * lanes
            )

        builder.loop(0, extent, SUM_STEPS, add_block)

    places = {**places, **ahead}
    if not in_blocks:
        panel.for_each_row_vector(
            functools.partial(add_classes, places, 0, extent), together * lanes
        )
    else:
        if totals:
            start = sweep.identities(step, lanes, totals=walk.is_long)
            panel.for_each_row_vector(lambda slot, _: store_totals(slot, start))
        sweep.over_outer_class_axes(panel, places, add_blocks, ())

    return lambda slot, _: [
        sweep.rounded(builder, *each)
        for each in zip(step.reductions, load_totals(slot), strict=True)
    ]


def _share_of(panel: Panel, place: Place, index: Value) -> Value:
    """The part of a vector of rows to prefetch at class `index`, so that all of it gets a turn."""
    builder, walk = panel.builder, panel.walk
    if walk.transposed_width:
        return builder.offset(place.pointer, index, walk.row_lanes * place.dtype.itemsize)
    return place.moved(builder, walk.class_axes[-1], index).pointer


def transpose_in(panel: Panel, source: Place, staged: Place, node: Node) -> None:
    """Copies the panel's short rows into scratch memory, where each column is contiguous."""
    builder = panel.builder

    def copy(_: Value, row: Value) -> None:
        vectors = [
            storage.load(builder, pointer, source.dtype, panel.walk.row_lanes)
            for pointer in _row_pointers(panel, source, row)
        ]
        columns = to_columns(builder, [sweep.as_scratch(builder, each, node) for each in vectors])
        for place, column in zip(_column_places(panel, staged, row), columns, strict=True):
            place.store(builder, column)

    panel.for_each_row_vector(copy)


def transpose_out(panel: Panel, staged: Place, target: Place) -> None:
    builder, walk = panel.builder, panel.walk

    def copy(_: Value, row: Value) -> None:
        places = _column_places(panel, staged, row)
        vectors = to_rows(
            builder, [each.load(builder, walk.row_axis, walk.row_lanes) for each in places]
        )
        for pointer, vector in zip(_row_pointers(panel, target, row), vectors, strict=True):
            storage.store(builder, pointer, target.dtype, vector)

    panel.for_each_row_vector(copy)


def _row_pointers(panel: Panel, place: Place, row: Value) -> list[Value]:
    builder, walk = panel.builder, panel.walk
    first, size = place.moved(builder, walk.row_axis, row).pointer, place.dtype.itemsize
    return [
        builder.offset(first, k * walk.row_lanes * size) for k in range(walk.transposed_width or 0)
    ]


def _column_places(panel: Panel, staged: Place, row: Value) -> list[Place]:
    builder, walk = panel.builder, panel.walk
    first = staged.moved(builder, walk.row_axis, row)
    return [first.moved(builder, walk.split_axis, k) for k in range(walk.transposed_width or 0)]
