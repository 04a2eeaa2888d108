"""What the GPU and TPU kernels share around the launch: the layout of rows, and the passes."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxact_kernels.maths.online import empty_state, merge_parts
from jaxact_kernels.maths.operands import CLASS_OPERANDS, Tile
from jaxact_kernels.maths.precision import widen
from jaxact_kernels.maths.program import RowProgram

Refs = dict[str, Any]  # Pallas references, by name


class Rows:
    """Operands reshaped to `(*groups, width)`, or `(*groups, 1)` for one value per row.

    Neighbouring axes merge into one group unless an operand is broadcast along just one of them,
    so that a broadcast mask keeps its small size.
    """

    def __init__(self, operands: Tile, axes: Sequence[int]) -> None:
        self._shape = jnp.broadcast_shapes(*(value.shape for value in operands.values()))
        axes = self._axes = tuple(axis % len(self._shape) for axis in axes)
        row_axes = [axis for axis in range(len(self._shape)) if axis not in axes]
        self._order = (*row_axes, *axes)
        class_shape = [self._shape[axis] for axis in axes]
        self.width = math.prod(class_shape)

        wide = {
            name: value
            for name, value in operands.items()
            if name in CLASS_OPERANDS
            and (self.width == 1 or any(value.shape[axis] > 1 for axis in axes))
        }
        by_pattern = itertools.groupby(
            (axis for axis in row_axes if self._shape[axis] > 1),
            lambda axis: [value.shape[axis] == 1 for value in wide.values()],
        )
        groups = [list(group) for _, group in by_pattern] or [[]]
        self.groups = tuple(math.prod(self._shape[axis] for axis in group) for group in groups)

        self.count = math.prod(self.groups)

        self.per_class: Tile = {}
        self.per_row: Tile = {}
        for name, value in operands.items():
            moved = value.transpose(self._order)
            if name in wide:
                sizes = [math.prod(value.shape[axis] for axis in group) for group in groups]
                moved = jnp.broadcast_to(moved, (*moved.shape[: len(row_axes)], *class_shape))
                self.per_class[name] = moved.reshape(*sizes, self.width)
            else:
                moved = jnp.broadcast_to(moved, self._moved_shape(per_row=True))
                self.per_row[name] = widen(moved.reshape(*self.groups, 1))

    def _moved_shape(self, per_row: bool) -> list[int]:
        return [1 if per_row and axis in self._axes else self._shape[axis] for axis in self._order]

    def restore(self, value: Array, per_row: bool) -> Array:
        """A kernel's result in the caller's layout."""
        inverse = [self._order.index(axis) for axis in range(len(self._order))]
        return value.reshape(self._moved_shape(per_row)).transpose(inverse)


def as_stored(value: Array, mask_dtype: DTypeLike) -> Array:
    """`value` as a kernel can load it: neither back end loads arrays of bools."""
    return value.astype(mask_dtype) if value.dtype == bool else value


def as_loaded(stored: Tile, operands: Tile) -> Tile:
    """Loaded values as the tile maths expects them."""
    return {
        name: value.astype(jnp.int32) != 0 if operands[name].dtype == bool else widen(value)
        for name, value in stored.items()
    }


def output_type(shape: Sequence[int], dtype: DTypeLike, operands: Tile) -> jax.ShapeDtypeStruct:
    """An output that, inside `shard_map`, varies over devices as the operands do."""
    varying = jax.typeof(next(iter(operands.values()))).manual_axis_type
    return jax.ShapeDtypeStruct(shape, dtype, manual_axis_type=varying)


class Launch(NamedTuple):
    """One launch over all rows, which reduces them, maps them, or both."""

    program: RowProgram
    rows: Rows
    per_row: Tile
    empty_state: dict[str, float]  # has no entries unless the launch reduces
    emitted_dtypes: dict[str, jnp.dtype]  # has no entries unless the launch maps

    @property
    def operands(self) -> Tile:
        return self.rows.per_class | self.per_row

    @property
    def reported_state(self) -> tuple[str, ...]:
        """The part of the state that is read after the launch, by the caller or a second one."""
        is_read = self.program.row_outputs() or not self.emitted_dtypes
        return tuple(self.empty_state) if is_read else ()


# Returns the state of each part of each row, shaped `(*groups, parts)`, and the emitted arrays.
Kernel = Callable[[Launch], tuple[Tile, Tile]]


def run_launches(kernel: Kernel, program: RowProgram, rows: Rows, one_launch: bool) -> Tile:
    """The outputs of `program`. Without `one_launch`, a reducing launch precedes a mapping one."""
    operands = rows.per_class | rows.per_row
    dtypes = program.class_dtypes(operands)
    values: Tile = {}
    emitted: Tile = {}
    if program.reduces:
        empty = empty_state(program, operands)
        state, emitted = kernel(
            Launch(program, rows, rows.per_row, empty, dtypes if one_launch else {})
        )
        if any(value.shape[-1] > 1 for value in state.values()):
            state = merge_parts(program, rows.per_row, state, axis=-1)
        if state:
            values = program.finish(rows.per_row, state)
    if dtypes and not emitted:
        _, emitted = kernel(Launch(program, rows, rows.per_row | values, {}, dtypes))
    outputs = {name: rows.restore(values[name], per_row=True) for name in program.row_outputs()}
    return outputs | {name: rows.restore(value, per_row=False) for name, value in emitted.items()}
