"""How a GPU kernel walks its rows: access width, unrolling, on-chip storage and row splitting."""

import dataclasses
import math

import jax.numpy as jnp

from jaxact_kernels.launch import Rows
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.tuning import Tuning

THREADS = 128  # one warpgroup
MAX_WIDTH = 2**31 - 2**16  # columns and blocks are counted in int32; offsets are int64

# Bytes that one block may use, for each compute capability that compiles these kernels.
SHARED_MEMORY = {
    "8.0": 163 << 10,
    "8.6": 99 << 10,
    "8.9": 99 << 10,
    "9.0": 227 << 10,
    "10.0": 227 << 10,
    "12.0": 99 << 10,
}
_REDUCTION_SCRATCH = 2 << 10
_ACCESS_BYTES = 16
_SERIES_VECTOR = 4  # more classes at once make a kernel with a series spill
_PARTS_WORTH_A_SECOND_READ = 8


@dataclasses.dataclass(frozen=True)
class Plan:
    """A row is `steps` loop steps of `unroll` tiles, then `loose` tiles, then its ragged ends."""

    width: int  # padded to a warpgroup if narrower
    vector: int  # adjacent elements in one access
    unroll: int
    steps: int
    loose: int
    parts: int = 1  # blocks that share a row's steps
    stash: bool = False  # the steps stay in shared memory between the two passes
    clustered: bool = False  # the parts exchange their states and finish the row themselves

    @property
    def tile(self) -> int:
        return THREADS * self.vector

    @property
    def ragged(self) -> bool:
        """Whether rows start at addresses that a vector access cannot use."""
        return self.width % self.vector != 0

    @property
    def part_steps(self) -> int:
        return -(-self.steps // self.parts)


def make_plan(program: RowProgram, rows: Rows, choices: Tuning, capability: str) -> Plan:
    width = max(rows.width, THREADS)
    floats = [v for v in rows.per_class.values() if jnp.issubdtype(v.dtype, jnp.floating)]
    vector = _ACCESS_BYTES // min(value.dtype.itemsize for value in floats)
    if program.has_series:
        vector = min(vector, _SERIES_VECTOR)
    while vector > 1 and _aligned_width(width, vector) < THREADS * vector:
        vector //= 2
    tiles = _aligned_width(width, vector) // (THREADS * vector)
    tile_bytes = vector * sum(value.dtype.itemsize for value in floats)  # for each thread
    mask_bytes = vector * (len(rows.per_class) - len(floats))
    # A series, or a soft cap's tanh, takes so many registers that a step would spill.
    step_bytes = choices.step_bytes // (
        2 if program.has_series or "soft_cap" in rows.per_row else 1
    )
    unroll = max(1, step_bytes // (tile_bytes + mask_bytes))
    if tiles <= unroll:
        return Plan(width, vector, unroll, steps=0, loose=tiles)

    two_passes = program.reduces and bool(program.class_outputs())
    row_bytes, room = tiles * THREADS * tile_bytes, SHARED_MEMORY[capability] - _REDUCTION_SCRATCH
    parts = max(1, min(choices.blocks // rows.count, tiles // unroll // 2))
    # A second read costs more than idle SMs do, until most of them are idle.
    if two_passes and parts < _PARTS_WORTH_A_SECOND_READ:
        parts = 1
    stash = two_passes and choices.resident and parts == 1 and row_bytes <= room
    # Each block of a cluster takes half the shared memory, so that a second block on the SM can
    # compute while the first one waits.
    cluster = min(choices.cluster, 2 ** math.ceil(math.log2(2 * row_bytes / room)))
    clustered = two_passes and row_bytes > room and row_bytes <= cluster * room * 3 // 4
    if stash and row_bytes > room // 2 and vector == 4 and not mask_bytes:
        # A block that is alone on its SM needs more loads in flight to hide their latency. Only
        # float32 leaves the registers for that.
        unroll *= 2
    steps, loose = divmod(tiles, unroll)
    return Plan(
        width,
        vector,
        unroll,
        steps,
        loose,
        cluster if clustered else parts,
        stash or clustered,
        clustered,
    )


def _aligned_width(width: int, vector: int) -> int:
    """The columns that every row has in whole aligned vectors, wherever it starts."""
    return width if width % vector == 0 else (width - (vector - 1)) // vector * vector
