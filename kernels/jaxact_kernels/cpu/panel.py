"""One task's view of memory: where its rows lie in each array, and its scratch space."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxact_kernels.cpu import storage
from jaxact_kernels.cpu.builder import I32, I64, POINTER, Builder, Index, Value, as_index, integers
from jaxact_kernels.cpu.handler import CACHE_LINE
from jaxact_kernels.cpu.plan import MOST_PANEL_ROWS, Grid, Tasks, Walk

PART_AXIS = -1  # in a state, it leads to the next part's copy
_MOST_GROUP_ROWS = 64
ROW_CAPACITY = MOST_PANEL_ROWS + _MOST_GROUP_ROWS  # the last panel has up to a group more


class Buffer(NamedTuple):
    """An input or an output, with the grid's axes along which it `varies`."""

    name: str
    dtype: np.dtype
    varies: tuple[bool, ...]


class Place(NamedTuple):
    """A position in an array, and the bytes to its neighbours along the axes that it varies on."""

    pointer: Value
    dtype: np.dtype
    strides: Mapping[int, Index]

    def moved(self, builder: Builder, axis: int, count: Index) -> "Place":
        if axis not in self.strides:
            return self
        return self._replace(pointer=builder.offset(self.pointer, count, self.strides[axis]))

    def load(self, builder: Builder, axis: int, lanes: int) -> Value:
        """A vector along `axis`, in which the array is either contiguous or broadcast."""
        return storage.load(builder, self.pointer, self.dtype, lanes, axis not in self.strides)

    def store(self, builder: Builder, value: Value) -> None:
        storage.store(builder, self.pointer, self.dtype, value)


def parameters(grid: Grid, walk: Walk, tasks: Tasks) -> list[int]:
    """What `Sizes` reads at run time."""
    extents = grid.class_sizes
    extents[walk.split_axis] -= tasks.part_size * (tasks.parts - 1)
    # A scratch array with a value for each class of the panel has its vectors' axis last.
    rows = {walk.row_axis: tasks.panel_rows + walk.group_rows * (walk.group_rows > 1)}
    extents = rows | extents if walk.class_lanes else extents | rows
    last = list(extents)[-1]
    lanes = walk.class_lanes or walk.row_lanes
    extents[last] += -extents[last] % lanes
    strides, elements = [0] * len(grid.sizes), 1
    for axis in reversed(extents):
        strides[axis], elements = elements, elements * extents[axis]
    return [elements + -elements % CACHE_LINE, *tasks, *grid.sizes, *strides]


class Sizes:
    """The kernel's run-time parameters."""

    def __init__(self, builder: Builder, pointer: Value, walk: Walk) -> None:
        rank, fields = len(walk.is_class), len(Tasks._fields)
        self.panel_elements, *numbers = (
            builder.read(builder.offset(pointer, 8 * i), I64) for i in range(1 + fields + 2 * rank)
        )
        self.tasks = Tasks(*numbers[:fields])
        self.grid, self.scratch_strides = numbers[fields:-rank], numbers[-rank:]
        if walk.transposed_width:
            self.grid[-1] = I64(walk.transposed_width)


class ScratchSize(NamedTuple):
    fixed_bytes: int
    bytes_per_element: int  # of the panel

    def total(self, parameters: Sequence[int]) -> int:
        return self.fixed_bytes + self.bytes_per_element * parameters[0]


class Scratch:
    """Hands out parts of a thread's scratch memory. Those of fixed size lie at its end."""

    def __init__(self, builder: Builder, pointer: Value, sizes: Sizes, walk: Walk) -> None:
        self._builder, self._pointer, self._sizes, self._walk = builder, pointer, sizes, walk
        self.size = ScratchSize(0, 0)
        self._fixed: Value = None

    def per_class(self, dtype: np.dtype) -> Place:
        """An array with a value for each class of the panel. Ask for these first."""
        assert self._fixed is None
        builder, walk = self._builder, self._walk
        strides: dict[int, Index] = {
            axis: builder.mul(self._sizes.scratch_strides[axis], I64(dtype.itemsize))
            for axis in (walk.row_axis, *walk.class_axes)
        }
        strides[walk.class_axes[-1] if walk.class_lanes else walk.row_axis] = dtype.itemsize
        place = Place(self._end_of_per_class(), dtype, strides)
        self.size = ScratchSize(0, self.size.bytes_per_element + dtype.itemsize)
        return place

    def close_per_class(self) -> None:
        self._fixed = self._end_of_per_class()

    def per_row(self, dtype: np.dtype, count: int = 1) -> Place:
        """An array with `count` adjacent values for each row of the panel."""
        row_bytes, used = dtype.itemsize * count, self.size.fixed_bytes
        size = math.ceil(row_bytes * ROW_CAPACITY / CACHE_LINE) * CACHE_LINE
        self.size = self.size._replace(fixed_bytes=used + size)
        with self._builder.goto_entry_block():
            pointer = self._builder.offset(self._fixed, used)
        return Place(pointer, dtype, {self._walk.row_axis: row_bytes})

    def _end_of_per_class(self) -> Value:
        elements = self._sizes.panel_elements
        return self._builder.offset(self._pointer, elements, self.size.bytes_per_element)


def whole_array(builder: Builder, table: Value, number: int, buffer: Buffer, sizes: Sizes) -> Place:
    """The start of a row-major buffer."""
    strides: dict[int, Index] = {}
    stride: Index = buffer.dtype.itemsize
    for axis in reversed(range(len(buffer.varies))):
        if buffer.varies[axis]:
            strides[axis], stride = stride, builder.mul(as_index(stride), sizes.grid[axis])
    pointer = builder.read(builder.offset(table, 8 * number), POINTER)
    return Place(pointer, buffer.dtype, strides | {PART_AXIS: stride})


@dataclasses.dataclass
class Panel:
    """The rows of one task, or one part of each of them."""

    builder: Builder
    walk: Walk
    rows: Value
    extents: dict[int, Index]  # along each class axis
    first_column: Value
    inputs: dict[str, Place]
    outputs: dict[str, Place]

    def for_each_row_vector(self, body: Callable[[Value, Value], None], rows: int = 0) -> None:
        """`body(slot, row)` for each vector of rows, or for each step of so many `rows`.

        The last group of rows overlaps the one before, so as to end in bounds. `slot` is where a
        step would start if it did not.
        """
        builder, group = self.builder, self.walk.group_rows
        covered = builder.and_(builder.add(self.rows, I64(group - 1)), I64(-group))
        last, overlap = builder.sub(covered, I64(group)), builder.sub(covered, self.rows)

        def step(slot: Value) -> None:
            back = builder.select(builder.icmp_signed(">=", slot, last), overlap, I64(0))
            body(slot, builder.sub(slot, back))

        builder.loop(0, covered, rows or self.walk.row_lanes, step)

    def columns(self, index: Value, offsets: Sequence[int]) -> Value:
        """The numbers of the columns at these offsets from the panel's column `index`."""
        builder = self.builder
        first = builder.trunc(builder.add(self.first_column, index), I32)
        return builder.add(builder.splat(first, len(offsets)), integers(offsets))


def locate(
    builder: Builder,
    walk: Walk,
    sizes: Sizes,
    task: Value,
    inputs: Mapping[str, Place],
    outputs: Mapping[str, Place],
) -> Panel:
    """The panel of a task. Tasks count through parts, then panels, then the other row axes."""
    tasks, start = sizes.tasks, {}

    def digit(base: Value) -> Value:
        nonlocal task
        task, remainder = builder.udiv(task, base), builder.urem(task, base)
        return remainder

    def piece(axis: int, size: Value, count: Value) -> tuple[Value, Value]:
        number = digit(count)
        start[axis] = builder.mul(number, size)
        is_last = builder.icmp_signed("==", builder.add(number, I64(1)), count)
        return number, builder.select(is_last, builder.sub(sizes.grid[axis], start[axis]), size)

    extents: dict[int, Index] = {axis: sizes.grid[axis] for axis in walk.class_axes}
    part, extents[walk.split_axis] = piece(walk.split_axis, tasks.part_size, tasks.parts)
    if walk.transposed_width:
        extents[walk.split_axis] = walk.transposed_width
    _, rows = piece(walk.row_axis, tasks.panel_rows, tasks.panels)
    for axis in reversed(range(walk.row_axis)):
        if not walk.is_class[axis]:
            start[axis] = digit(sizes.grid[axis])

    def at_start(place: Place, is_output: bool) -> Place:
        for axis, index in start.items():
            place = place.moved(builder, axis, index)
        is_state = is_output and walk.split_axis not in place.strides
        return place.moved(builder, PART_AXIS, part) if is_state else place

    return Panel(
        builder,
        walk,
        rows,
        extents,
        start[walk.split_axis],
        {name: at_start(place, False) for name, place in inputs.items()},
        {name: at_start(place, True) for name, place in outputs.items()},
    )
