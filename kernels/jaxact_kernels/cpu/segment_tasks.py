"""The body of a kernel whose rows are segments. A task is one part of one array of entries.

The entries and their heads are read as one flat stream of vectors. Each pair of a segment and a
head has a *slot* in arrays of values per row, from which lanes gather and into which they reduce.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxact_kernels.cpu import sweep
from jaxact_kernels.cpu.builder import I32, I64, POINTER, Builder, Value, vector_type
from jaxact_kernels.cpu.graph import Node, in_order
from jaxact_kernels.cpu.handler import RUN_TASKS
from jaxact_kernels.cpu.instructions import Known, evaluate
from jaxact_kernels.cpu.panel import Buffer, Place, ScratchSize
from jaxact_kernels.cpu.processor import Processor
from jaxact_kernels.cpu.steps import Pass, Reduction, Steps

# Sixteen lanes would get instructions that only AVX-512 has.
_LARGEST_GROUP = 8


class SegmentWalk(NamedTuple):
    heads: int
    lanes: int

    @property
    def group(self) -> int:
        """How many adjacent lanes always belong to one entry, and so have adjacent slots."""
        return math.gcd(self.heads, self.lanes, _LARGEST_GROUP)


class SegmentSizes(NamedTuple):
    slots: Any
    entries: Any
    part_entries: Any  # the last part takes what is left over
    arrays: Any  # more than one under vmap


def define_segment_tasks(
    module: Any,
    name: str,
    steps: Steps,
    walk: SegmentWalk,
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    processor: Processor,
) -> tuple[Any, ScratchSize]:
    """As `tasks.define_tasks`. The parameters are `SegmentSizes`.

    A buffer `varies` with the entry and with the head, or with neither if it has a value per slot.
    """
    builder = Builder(module, name, RUN_TASKS, processor)
    table, parameters, scratch, first, stop = builder.function.args
    fields = range(len(SegmentSizes._fields))
    sizes = SegmentSizes(*(builder.read(builder.offset(parameters, 8 * i), I64) for i in fields))

    scratch_size = ScratchSize(0, 0)

    def run_task(task: Value) -> None:
        nonlocal scratch_size
        body = _Task(builder, walk, sizes, scratch, task)
        sources = {each.name: body.place(table, i, each, False) for i, each in enumerate(inputs)}
        targets = {
            each.name: body.place(table, i, each, True)
            for i, each in enumerate(outputs, len(inputs))
        }
        for step in steps.passes:
            body.run_pass(step, sources, targets)
        body.store_row_values(
            [(node, targets[n]) for n, node in steps.row_results.items()], sources
        )
        scratch_size = ScratchSize(0, body.scratch_bytes_per_slot)

    builder.loop(first, stop, 1, run_task)
    builder.ret_void()
    return builder.function, scratch_size


class _Task:
    """Tasks count through the arrays, and then through their parts."""

    def __init__(
        self, builder: Builder, walk: SegmentWalk, sizes: SegmentSizes, scratch: Value, task: Value
    ) -> None:
        self.builder, self.walk, self.scratch, self.slots = builder, walk, scratch, sizes.slots
        self.number, self.array = task, builder.urem(task, sizes.arrays)
        start = builder.mul(builder.udiv(task, sizes.arrays), sizes.part_entries)
        self.first_entry = builder.add(builder.mul(self.array, sizes.entries), start)
        entries = builder.least(sizes.part_entries, builder.sub(sizes.entries, start))
        self.elements = builder.mul(entries, I64(walk.heads))
        self.last_segment = builder.sub(builder.udiv(self.slots, I64(walk.heads)), I64(1))
        self.scratch_bytes_per_slot = 0
        self.totals: dict[Node, tuple[Reduction, Place]] = {}

    def place(self, table: Value, number: int, buffer: Buffer, is_output: bool) -> Place:
        """The start of this task's part of a buffer. Each part writes a state of its own."""
        builder, (by_entry, by_head) = self.builder, buffer.varies
        if by_entry:
            start = builder.mul(self.first_entry, I64(self.walk.heads if by_head else 1))
        else:
            start = builder.mul(self.number if is_output else self.array, self.slots)
        whole = _flat(builder.read(builder.offset(table, 8 * number), POINTER), buffer.dtype)
        return whole.moved(builder, 0, start)

    def new_slots(self, dtype: np.dtype) -> Place:
        start = self.builder.offset(self.scratch, self.slots, self.scratch_bytes_per_slot)
        self.scratch_bytes_per_slot += dtype.itemsize
        return _flat(start, dtype)

    def for_each_vector(
        self, size: Value, tail_lanes: int, body: Callable[[Value, int], None]
    ) -> None:
        """`body(index, lanes)` for whole vectors, and then for narrower ones up to `size`."""
        builder, lanes = self.builder, self.walk.lanes
        whole = builder.and_(size, I64(-lanes))
        builder.loop(0, whole, lanes, lambda index: body(index, lanes))
        if tail_lanes < lanes:
            builder.loop(whole, size, tail_lanes, lambda index: body(index, tail_lanes))

    def store_row_values(
        self, targets: Sequence[tuple[Node, Place]], sources: sweep.Places
    ) -> None:
        """Computes these in every slot, from the operands and the reductions so far."""
        builder = self.builder
        roots = [node for node, _ in targets]
        leaves = [node for node in in_order(roots) if node.operation == "input"]

        def load(node: Node, slot: Value, lanes: int) -> Value:
            reduction, place = self.totals.get(node) or (None, sources[node.detail])
            value = place.moved(builder, 0, slot).load(builder, 0, lanes)
            return value if reduction is None else sweep.rounded(builder, reduction, value)

        def at(slot: Value, lanes: int) -> None:
            known = {node: load(node, slot, lanes) for node in leaves}
            evaluate(builder, roots, [known], lanes)
            for node, place in targets:
                value = sweep.as_scratch(builder, known[node], node)
                place.moved(builder, 0, slot).store(builder, value)

        if targets:
            self.for_each_vector(self.slots, 1, at)

    def run_pass(self, step: Pass, sources: sweep.Places, targets: sweep.Places) -> None:
        builder = self.builder
        maxima = {node: place for node, (each, place) in self.totals.items() if not each.is_sum}
        stored = maxima | {
            node: sources[node.detail]
            for node in step.row_values
            if node.operation == "input" and node not in self.totals
        }
        fresh = {
            node: self.new_slots(sweep.scratch_dtype(node.dtype))
            for node in step.row_values
            if node not in stored
        }
        row = {node: (stored | fresh)[node] for node in step.row_values}
        totals = [(each, self.new_slots(sweep.total_dtype(each))) for each in step.reductions]
        starts = [(each.identity.astype(place.dtype), place) for each, place in totals]
        self.store_row_values([*fresh.items(), *starts], sources)

        def at(index: Value, lanes: int) -> None:
            group = self.walk.group
            slots = [
                self.slot_of(sources["segment"], index, lane) for lane in range(0, lanes, group)
            ]
            known: Known = {
                node: sweep.as_node(builder, self.gather(place, slots), node)
                for node, place in row.items()
            }
            for name, node in step.loads.items():
                known[node] = sources[name].moved(builder, 0, index).load(builder, 0, lanes)
            terms = [each.term for each in step.reductions]
            evaluate(builder, [*terms, *step.stores.values()], [known], lanes)
            for name, node in step.stores.items():
                targets[name].moved(builder, 0, index).store(builder, known[node])
            for reduction, place in totals:
                self.reduce_into(place, slots, reduction, known[reduction.term])

        self.for_each_vector(self.elements, self.walk.group, at)
        self.totals |= {reduction.result: (reduction, place) for reduction, place in totals}

    def slot_of(self, ids: Place, index: Value, lane: int) -> Value:
        """That of an element. An id out of range takes the last segment, and so stays in bounds."""
        builder, heads = self.builder, self.walk.heads
        if self.walk.group == heads:
            entry, head = builder.add(builder.udiv(index, I64(heads)), I64(lane // heads)), I64(0)
        else:
            element = builder.add(index, I64(lane))
            entry, head = builder.udiv(element, I64(heads)), builder.urem(element, I64(heads))
        segment = builder.zext(builder.read(ids.moved(builder, 0, entry).pointer, I32), I64)
        return builder.add(builder.mul(builder.least(segment, self.last_segment), I64(heads)), head)

    def gather(self, place: Place, slots: Sequence[Value]) -> Value:
        builder = self.builder
        pieces = [place.moved(builder, 0, slot).load(builder, 0, self.walk.group) for slot in slots]
        while len(pieces) > 1:
            both = range(2 * pieces[0].type.count)
            pairs = zip(pieces[::2], pieces[1::2], strict=True)
            pieces = [builder.shuffle(low, high, both) for low, high in pairs]
        return pieces[0]

    def reduce_into(
        self, place: Place, slots: Sequence[Value], reduction: Reduction, terms: Value
    ) -> None:
        """A group at a time, since several lanes may have the same slot."""
        builder, group = self.builder, self.walk.group
        if place.dtype != reduction.term.dtype:
            terms = builder.fpext(terms, vector_type(place.dtype, terms.type.count))
        for number, slot in enumerate(slots):
            term = builder.shuffle(terms, terms, range(number * group, (number + 1) * group))
            total = place.moved(builder, 0, slot)
            total.store(
                builder, sweep.combine(builder, reduction, total.load(builder, 0, group), term)
            )


def _flat(pointer: Value, dtype: np.dtype) -> Place:
    return Place(pointer, dtype, {0: dtype.itemsize})
