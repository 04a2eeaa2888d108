"""Block sizes for the TPU kernel, from the VMEM of the chip."""

import bisect
import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxact_kernels.launch import Rows
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.tuning import Tuning

# VMEM holds whole tiles. One has 8 rows of float32, 16 of bfloat16 or 32 of int8.
LANES = 128
_TILE_COLUMN_BYTES = 32
# No program has more float32 values alive at once, for each class of a chunk and for each row.
# A test counts them.
_CLASS_TEMPORARIES = 20
_ROW_TEMPORARIES = 48
# Every chunk ends in reductions across the lanes, which a narrower one would not repay.
_LEAST_CHUNK_WIDTH = 1024


@dataclasses.dataclass(frozen=True)
class Plan:
    block_rows: int
    block_width: int  # the columns that are in VMEM together
    chunk_width: int  # those of them that are computed together
    vmem_limit: int


def stored_dtype(dtype: jnp.dtype) -> jnp.dtype:
    """How a kernel is given values per class: TPUs have no float16, and load no bools."""
    return jnp.dtype({"float16": jnp.float32, "bool": jnp.int8}.get(dtype.name, dtype))


def make_plan(program: RowProgram, rows: Rows, choices: Tuning, vmem_bytes: int) -> Plan:
    limit = vmem_bytes * 3 // 4  # the rest is the compiler's
    planner = _Planner(program, rows, choices.block_elements, limit)
    revisits = program.reduces and bool(program.class_outputs())
    resident = planner.resident() if revisits and choices.resident else None
    return resident or planner.tiled()


def _round_up(size: int, unit: int) -> int:
    return pl.cdiv(size, unit) * unit


def _largest(unit: int, bound: int, fits: Callable[[int], bool]) -> int:
    """The largest multiple of `unit` up to `bound` that fits, or else `unit`."""
    sizes = range(unit, bound + 1, unit)
    return unit * max(1, bisect.bisect(sizes, False, key=lambda size: not fits(size)))


def _even_share(size: int, most: int, unit: int) -> int:
    """A block size up to `most` that needs no more blocks, and leaves the last least empty."""
    return min(size, _round_up(pl.cdiv(size, pl.cdiv(size, most)), unit))


class _Planner:
    def __init__(self, program: RowProgram, rows: Rows, elements: int, limit: int) -> None:
        self.height, self.width = rows.groups[-1], rows.width
        self.elements, self.limit = elements, limit
        operands = rows.per_class | rows.per_row
        emitted = program.class_dtypes(operands).values()
        arrays = [(value.shape[-2], value.dtype) for value in rows.per_class.values()]
        arrays += [(self.height, dtype) for dtype in emitted]
        self.arrays = [(height, stored_dtype(dtype).itemsize) for height, dtype in arrays]
        # The rows in a tile of each array that is cut into blocks of rows, from most to fewest.
        sizes = sorted({itemsize for height, itemsize in self.arrays if height > 1} or {4})
        self.tile_rows = [_TILE_COLUMN_BYTES // itemsize for itemsize in sizes]

    def fits(self, block_rows: int, block_width: int, chunk_width: int) -> bool:
        def padded_bytes(height: int, width: int, itemsize: int) -> int:
            column = min(height, block_rows) * itemsize
            return _round_up(column, _TILE_COLUMN_BYTES) * _round_up(width, LANES)

        buffers = sum(padded_bytes(height, block_width, size) for height, size in self.arrays)
        temporaries = _CLASS_TEMPORARIES * padded_bytes(self.height, chunk_width, 4)
        temporaries += _ROW_TEMPORARIES * padded_bytes(self.height, 1, 4)
        return 2 * buffers + temporaries <= self.limit  # every array is double-buffered

    def resident(self) -> Plan | None:
        """Whole rows in each block, if they fit. Room for them may cost a mask its full tiles."""
        least_chunk = min(self.width, _LEAST_CHUNK_WIDTH)
        for block_rows in self.tile_rows:
            if self.fits(block_rows, self.width, least_chunk):
                return self._whole_rows(block_rows)
        return None

    def tiled(self) -> Plan:
        """Blocks that are each one chunk, so that a long row takes several."""
        least_rows = self.tile_rows[0]
        widest = self._widest_chunk(least_rows, lambda w: self.fits(least_rows, w, w))
        return self._filled(least_rows, _even_share(self.width, widest, LANES))

    def _whole_rows(self, least_rows: int) -> Plan:
        widest = self._widest_chunk(least_rows, lambda w: self.fits(least_rows, self.width, w))
        if widest >= self.width:
            return self._filled(least_rows, self.width)
        return Plan(min(least_rows, self.height), self.width, widest, self.limit)

    def _widest_chunk(self, block_rows: int, fits: Callable[[int], bool]) -> int:
        computed_rows = _round_up(min(block_rows, self.height), _TILE_COLUMN_BYTES // 4)
        return _largest(LANES, self.elements // computed_rows, fits)

    def _filled(self, least_rows: int, width: int) -> Plan:
        """Blocks of one chunk, with as many rows as bring them up to size."""
        bound = self.elements // _round_up(width, LANES)
        most_rows = _largest(least_rows, bound, lambda rows: self.fits(rows, width, width))
        return Plan(_even_share(self.height, most_rows, least_rows), width, width, self.limit)
