"""How a GPU kernel walks its rows: access width, unrolling, on-chip storage and row splitting."""

import dataclasses

import jax.numpy as jnp

from jaxact_kernels.launch import Rows
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.tuning import Tuning

THREADS = 128  # one warpgroup
MAX_WIDTH = 2**31 - 2**16  # columns and blocks are counted in int32; offsets are int64

# Bytes that one block may use, for each compute capability that compiles these kernels.
SHARED_MEMORY = {
    "8.0": 163 << 10,
    "8.9": 99 << 10,
    "9.0": 227 << 10,
    "10.0": 227 << 10,
    "12.0": 99 << 10,
}
_REDUCTION_SCRATCH = 2 << 10
_ACCESS_BYTES = 16


@dataclasses.dataclass(frozen=True)
class Plan:
    """A row is `steps` loop steps of `unroll` tiles, then `loose` tiles, then its ragged ends."""

    width: int  # padded to a warpgroup if narrower
    vector: int  # adjacent elements in one access
    unroll: int
    steps: int
    loose: int
    parts: int  # blocks that share a row's steps
    stash: bool
    clustered: bool  # the parts exchange their states and finish the row themselves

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
    while vector > 1 and _aligned_width(width, vector) < THREADS * vector:
        vector //= 2
    tiles = _aligned_width(width, vector) // (THREADS * vector)
    tile_bytes = vector * sum(value.dtype.itemsize for value in floats)  # for each thread
    unroll = max(1, choices.step_bytes // tile_bytes)
    if tiles <= unroll:
        return Plan(width, vector, unroll, 0, tiles, parts=1, stash=False, clustered=False)

    steps, loose = divmod(tiles, unroll)
    plan = Plan(width, vector, unroll, steps, loose, parts=1, stash=False, clustered=False)
    two_passes = program.reduces and bool(program.class_outputs())
    room = (SHARED_MEMORY[capability] - _REDUCTION_SCRATCH) // (THREADS * tile_bytes * unroll)
    blocks_needed = 1 << (-(-steps // room) - 1).bit_length()
    if two_passes and 1 < blocks_needed <= choices.cluster:
        return dataclasses.replace(plan, parts=blocks_needed, stash=True, clustered=True)
    parts = max(1, min(choices.blocks // rows.count, steps // 2))
    stash = two_passes and choices.resident and steps <= room
    # A second read costs more than idle SMs do, until most of them are idle.
    if stash and rows.count * 16 >= choices.blocks or two_passes and parts < 8:
        parts = 1
    return dataclasses.replace(plan, parts=parts, stash=stash and parts == 1)


def _aligned_width(width: int, vector: int) -> int:
    """The columns that every row has in whole aligned vectors, wherever it starts."""
    return width if width % vector == 0 else (width - (vector - 1)) // vector * vector
