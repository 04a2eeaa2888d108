"""How a CPU kernel walks its arrays, in tasks that each take a panel of neighbouring rows.

The code depends on a `Walk` alone. Sizes reach it at run time, so that shapes share kernels.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxact_kernels.tuning import Tuning

MOST_PANEL_ROWS = 512
SUM_STEPS = 32  # terms that a lane adds in the working dtype, before it adds them to a float64
_LEAST_STRIDED_ROWS = 256  # so that each class of a panel is a run of several cache lines


class Grid(NamedTuple):
    """The operands' axes, with neighbours merged where every operand treats them alike."""

    sizes: tuple[int, ...]
    is_class: tuple[bool, ...]
    varies: dict[str, tuple[bool, ...]]  # False where an operand is broadcast

    @property
    def row_axis(self) -> int:
        """The last axis that is not a class axis. A panel's rows are neighbours along it."""
        return max(axis for axis, is_class in enumerate(self.is_class) if not is_class)

    @property
    def class_sizes(self) -> dict[int, int]:
        return {axis: size for axis, size in enumerate(self.sizes) if self.is_class[axis]}


def make_grid(shapes: Mapping[str, Sequence[int]], class_axes: Sequence[int]) -> Grid:
    """The grid of operands of one rank. It has a row axis and a class axis, if only of size 1."""
    shape = [max(sizes) for sizes in zip(*shapes.values(), strict=True)]

    def pattern(axis: int) -> tuple[bool, ...]:
        return axis in class_axes, *(each[axis] > 1 for each in shapes.values())

    axes = [axis for axis in range(-len(shape), 0) if shape[axis] > 1]
    merged = [
        (math.prod(shape[axis] for axis in group), *key)
        for key, group in itertools.groupby(axes, pattern)
    ]
    broadcast = [False] * len(shapes)
    if all(is_class for _, is_class, *_ in merged):
        merged.insert(0, (1, False, *broadcast))
    if not any(is_class for _, is_class, *_ in merged):
        merged.insert(0, (1, True, *broadcast))
    sizes, is_class, *varies = zip(*merged, strict=True)
    return Grid(sizes, is_class, dict(zip(shapes, varies, strict=True)))


@dataclasses.dataclass(frozen=True)
class Walk:
    """Vectors run along a row, or across rows with a lane for each."""

    is_class: tuple[bool, ...]
    row_axis: int
    split_axis: int  # the class axis along which a row may be cut into parts
    row_lanes: int
    row_vectors: int  # that are worked on at once, across rows
    class_lanes: int | None  # None if vectors run across rows
    transposed_width: int | None  # of short rows, which are transposed to run across them
    is_long: bool  # whether a lane adds more than SUM_STEPS terms

    @property
    def group_rows(self) -> int:
        """The fewest rows that a panel may have."""
        return self.row_lanes * self.row_vectors

    @property
    def class_axes(self) -> list[int]:
        return [axis for axis, is_class in enumerate(self.is_class) if is_class]


class Tasks(NamedTuple):
    """The last panel along the row axis, and the last part of a row, take what is left over."""

    panel_rows: int
    panels: int
    part_size: int
    parts: int
    total: int


def make_plan(grid: Grid, lanes: int, threads: int, choices: Tuning) -> tuple[Walk, Tasks]:
    rows, classes = grid.sizes[grid.row_axis], grid.class_sizes
    width, split_axis = math.prod(classes.values()), max(classes, key=classes.__getitem__)
    strided = not grid.is_class[-1]
    fills_badly = width < lanes or lanes < width < 1.25 * lanes
    transposed = not strided and len(classes) == 1 and fills_badly and rows >= lanes
    class_lanes = None if strided or transposed else _power_of_two(min(lanes, grid.sizes[-1]))

    # A transposed panel is in the cache twice.
    panel_rows = choices.panel_elements // (2 if transposed else 1) // width
    panel_rows = max(panel_rows, _LEAST_STRIDED_ROWS if strided else 1)
    panel_rows = min(panel_rows, MOST_PANEL_ROWS, rows)
    row_lanes = _power_of_two(min(class_lanes, panel_rows) if class_lanes else min(lanes, rows))
    row_vectors = 4 if not class_lanes and rows >= 32 * row_lanes else 1
    group = row_lanes * row_vectors
    panel_rows = max(1, panel_rows // group) * group
    panels = -(-(rows - rows % group) // panel_rows)
    all_panels = panels * math.prod(grid.sizes) // (rows * width)

    # Rows are cut when they outgrow the caches, or are too few to keep the threads evenly busy.
    elements = panel_rows * width
    uneven = -all_panels % threads > all_panels // 4
    part_size = classes[split_axis]
    if elements > choices.whole_elements or (uneven and elements >= 4 * choices.part_elements):
        least = lanes if class_lanes else SUM_STEPS
        part_size = max(1, part_size * choices.part_elements // elements // least) * least
        part_size = min(part_size, classes[split_axis])
    parts = classes[split_axis] // part_size

    is_long = len(classes) > 1 or width > SUM_STEPS * (class_lanes or 1)
    short = width if transposed else None
    walk = Walk(
        grid.is_class,
        grid.row_axis,
        split_axis,
        row_lanes,
        row_vectors,
        class_lanes,
        short,
        is_long,
    )
    return walk, Tasks(panel_rows, panels, part_size, parts, all_panels * parts)


def _power_of_two(limit: int) -> int:
    return 1 << limit.bit_length() - 1
