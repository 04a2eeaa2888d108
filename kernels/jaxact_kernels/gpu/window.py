"""One row of flat arrays in device memory, read and written in windows of adjacent columns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxact_kernels.gpu.plan import THREADS, Plan
from jaxact_kernels.launch import Refs, Rows
from jaxact_kernels.maths.operands import Tile


class Window(NamedTuple):
    """`THREADS * vector` columns from `start`. Only those in `counted` enter a reduction."""

    start: Array | int
    vector: int
    counted: tuple[Array | int, Array | int] | None = None

    @property
    def size(self) -> int:
        return THREADS * self.vector

    @property
    def layout(self) -> Any:
        return plgpu.Layout.WG_STRIDED((self.size,), vec_size=self.vector)

    def columns(self) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, (self.size,), 0, layout=self.layout) + self.start

    def load(self, ref: Any, where: Any) -> Array:
        return plgpu.load(ref.at[where], layout=self.layout, optimized=False)


class Row:
    """Row `index`. Vector windows start `head` columns in, at its first aligned address."""

    def __init__(self, index: Array, rows: Rows, plan: Plan) -> None:
        self._index, self._rows, self._plan = index, rows, plan
        # int32 may wrap here, which leaves the low bits right.
        self.head = (index * -plan.width) & (plan.vector - 1) if plan.ragged else 0

    def tile(self, number: Array | int) -> Window:
        return Window(self.head + number * self._plan.tile, self._plan.vector)

    def ends(self) -> list[Window]:
        """Windows for what the loop leaves. Those that overlap others count only new columns."""
        plan, first = self._plan, self._plan.steps * self._plan.unroll
        if self._rows.width < THREADS:
            return [Window(0, 1, (0, self._rows.width))]
        windows = [self.tile(first + number) for number in range(plan.loose)]
        covered = self.head + (first + plan.loose) * plan.tile
        aligned_end = self.head + ((plan.width - self.head) & -plan.vector)
        if plan.ragged or plan.width % plan.tile:
            windows.append(Window(aligned_end - plan.tile, plan.vector, (covered, aligned_end)))
        if plan.ragged:
            windows.append(Window(0, 1, (0, self.head)))
            windows.append(Window(plan.width - THREADS, 1, (aligned_end, plan.width)))
        return windows

    def read(self, refs: Refs, window: Window) -> Tile:
        shapes = {name: self._rows.per_class[name].shape[:-1] for name in refs}
        return {
            name: window.load(ref, self._slice(window, shapes[name])) for name, ref in refs.items()
        }

    def write(self, refs: Refs, window: Window, values: Tile) -> None:
        for name, ref in refs.items():
            value = plgpu.layout_cast(values[name].astype(ref.dtype), window.layout)
            ref[self._slice(window, self._rows.groups)] = value

    def _slice(self, window: Window, groups: tuple[int, ...]) -> Any:
        full = groups == self._rows.groups
        index = self._index if full else self._broadcast_index(groups)
        with jax.enable_x64(True):  # real vocabularies pass 2**31 elements
            offset = index.astype(jnp.int64) * self._plan.width + jnp.asarray(
                window.start, jnp.int64
            )
            # With a ragged width, a broadcast operand's row may start at another alignment.
            if full or not self._plan.ragged:
                # The mask changes no offset. It lets Mosaic (JAX 0.11.2 to 0.12.2) prove the
                # alignment that a vector access needs.
                offset = pl.multiple_of(offset & -window.vector, window.vector)
            return pl.ds(offset, window.size)

    def _broadcast_index(self, groups: tuple[int, ...]) -> Array:
        """This row's index in an operand that has size 1 for some of the groups."""
        index, rest, stride = jnp.int32(0), self._index, 1
        for own, size in zip(reversed(groups), reversed(self._rows.groups), strict=True):
            if own > 1:
                index, stride = index + lax.rem(rest, size) * stride, stride * size
            rest = lax.div(rest, size)
        return index
