"""Block sizes for the TPU kernel, from the VMEM of the chip."""

import dataclasses

from jaxact_kernels.launch import Rows
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.tuning import Tuning

LANES = 128
SUBLANES = 32  # rows in the smallest tile of int8; a multiple of those for wider types
# No program has more block-sized float32 values alive at once; a test counts them.
TEMPORARIES = 20
_STATE_VALUES = 32  # per-row operands and states, each padded to a tile's lanes


@dataclasses.dataclass(frozen=True)
class Plan:
    block_rows: int
    block_width: int
    vmem_limit: int


def make_plan(program: RowProgram, rows: Rows, choices: Tuning, vmem_bytes: int) -> Plan:
    limit = vmem_bytes * 3 // 4  # the rest is the compiler's
    arrays = len(rows.per_class) + len(program.class_outputs())
    element_bytes = 4 * (2 * arrays + TEMPORARIES)  # each array is double-buffered
    row_bytes = 4 * 2 * LANES * _STATE_VALUES
    # The narrowest array decides how few rows a block may have.
    least_rows = SUBLANES // min(value.dtype.itemsize for value in rows.per_class.values())

    width = -(-rows.width // LANES) * LANES
    widest = (limit // least_rows - row_bytes) // element_bytes // LANES * LANES
    reads_twice = program.reduces and bool(program.class_outputs())
    if not (reads_twice and choices.resident and width <= widest):
        width = min(width, widest, max(LANES, choices.block_elements // SUBLANES // LANES * LANES))
    most_rows = limit // (width * element_bytes + row_bytes)
    block_rows = max(1, min(most_rows, choices.block_elements // width) // least_rows) * least_rows
    return Plan(min(block_rows, rows.groups[-1]), min(width, rows.width), limit)
