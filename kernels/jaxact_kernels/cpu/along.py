"""A pass whose vectors run along each row, for classes that are adjacent in memory."""

import functools
from collections.abc import Sequence

from jaxact_kernels.cpu import sweep
from jaxact_kernels.cpu.builder import I32, I64, Index, Value, integers
from jaxact_kernels.cpu.instructions import Known
from jaxact_kernels.cpu.panel import Panel, Place, Scratch
from jaxact_kernels.cpu.plan import SUM_STEPS
from jaxact_kernels.cpu.shuffles import reduce_each
from jaxact_kernels.cpu.steps import Pass
from jaxact_kernels.cpu.sweep import LoadRowValues, Places, Results, Spot

_Row = tuple[Places, Known]


def sweep_along(
    panel: Panel,
    scratch: Scratch,
    step: Pass,
    places: Places,
    row_values: LoadRowValues,
    ahead: Places,
) -> Results:
    """Leaves a vector of partial results for each row, whose lanes are combined later."""
    builder, walk = panel.builder, panel.walk
    lanes = walk.class_lanes
    assert lanes is not None
    partials = [scratch.per_row(each.term.dtype, lanes) for each in step.reductions]
    runs = _Runs(panel, step, lanes, list(ahead))
    together = 1 if walk.is_long else min(step.unroll, walk.row_lanes)

    def reduce_rows(_: Value, first: Value) -> None:
        rows = [builder.add(first, I64(k)) for k in range(together)]
        starts = [
            (sweep.moved(builder, {**places, **ahead}, walk.row_axis, row), row_values(row))
            for row in rows
        ]
        results = [runs.long_row(*starts[0])] if walk.is_long else runs.short_rows(starts)
        for row, sums in zip(rows, results, strict=True):
            for partial, value in zip(partials, sums, strict=True):
                partial.moved(builder, walk.row_axis, row).store(builder, value)

    panel.for_each_row_vector(reduce_rows, together)

    def of_rows(partial: Place, row: Value) -> list[Value]:
        first = partial.moved(builder, walk.row_axis, row)
        return [
            first.moved(builder, walk.row_axis, each).load(builder, walk.row_axis, lanes)
            for each in range(walk.row_lanes)
        ]

    return lambda _, row: [
        reduce_each(builder, of_rows(partial, row), functools.partial(sweep.combine, builder, each))
        for each, partial in zip(step.reductions, partials, strict=True)
    ]


class _Runs:
    """The loops over a contiguous run of classes.

    A run's tail is a whole vector that ends with it, so no access needs a mask. It overlaps
    the vector before it, and its sums skip those lanes.
    """

    def __init__(self, panel: Panel, step: Pass, lanes: int, prefetched: Sequence[str]) -> None:
        self.panel, self.step, self.lanes, self.prefetched = panel, step, lanes, prefetched
        builder, self.axis = panel.builder, panel.walk.class_axes[-1]
        self.zeros = sweep.identities(step, lanes)
        self.bulk_stop = builder.and_(builder.sub(panel.extents[self.axis], I64(1)), I64(-lanes))
        self.tail = builder.sub(panel.extents[self.axis], I64(lanes))
        repeated = builder.splat(builder.trunc(builder.sub(self.bulk_stop, self.tail), I32), lanes)
        self.is_new = builder.icmp_signed(">=", integers(range(lanes)), repeated)

    def short_rows(self, rows: Sequence[_Row], start: Index = 0) -> Sequence[Sequence[Value]]:
        """The sums of each of these rows, from column `start` on."""
        builder = self.panel.builder

        def add_vectors(index: Value, sums: Sequence[Sequence[Value]]) -> list[list[Value]]:
            pairs = zip(rows, sums, strict=True)
            return self._visit([Spot(*row, index, own) for row, own in pairs])

        start_sums = [self.zeros] * len(rows)
        bulk = builder.loop(start, self.bulk_stop, self.lanes, add_vectors, start_sums)
        return [
            [
                builder.select(self.is_new, after, before) if reduction.is_sum else after
                for reduction, before, after in zip(self.step.reductions, *both, strict=True)
            ]
            for both in zip(bulk, add_vectors(self.tail, bulk), strict=True)
        ]

    def long_row(self, places: Places, known: Known) -> list[Value]:
        """The sums of one row, added up in blocks."""
        builder, step = self.panel.builder, self.step
        stride = self.lanes * step.unroll
        unrolled_stop = builder.and_(self.bulk_stop, I64(-stride))
        has_sums = any(each.is_sum for each in step.reductions)
        block_size = I64(SUM_STEPS * stride) if has_sums else unrolled_stop
        combined = functools.partial(sweep.combine_all, builder, step)

        def add_run(places: Places, totals: Sequence[Value]) -> Sequence[Value]:
            def add_vectors(index: Value, sums: Sequence[Sequence[Value]]) -> list[list[Value]]:
                indices = [builder.add(index, I64(k)) for k in range(0, stride, self.lanes)]
                return self._visit(
                    [Spot(places, known, *each) for each in zip(indices, sums, strict=True)]
                )

            def add_block(start: Value, totals: Sequence[Value]) -> list[Value]:
                stop = builder.least(builder.add(start, block_size), unrolled_stop)
                sums = builder.loop(start, stop, stride, add_vectors, [self.zeros] * step.unroll)
                return combined(totals, functools.reduce(combined, sums))

            totals = builder.loop(0, unrolled_stop, block_size, add_block, totals)
            return combined(totals, *self.short_rows([(places, known)], unrolled_stop))

        start = sweep.identities(step, self.lanes, totals=True)
        totals = sweep.over_outer_class_axes(self.panel, places, add_run, start)
        return [sweep.rounded(builder, *each) for each in zip(step.reductions, totals, strict=True)]

    def _visit(self, spots: Sequence[Spot]) -> list[list[Value]]:
        builder = self.panel.builder
        for spot in spots:
            for name in self.prefetched:
                builder.prefetch(spot.places[name].moved(builder, self.axis, spot.index).pointer)
        return sweep.visit(self.panel, self.step, spots)
