"""The way in to the kernels. Pallas and llvmlite are slow to import, so that waits for a kernel."""

import dataclasses
import enum
from typing import NamedTuple

import jax

from jaxact_kernels.launch import Rows
from jaxact_kernels.maths import series
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.tuning import Tuning


class Backend(enum.Enum):
    CPU = enum.auto()
    GPU = enum.auto()
    TPU = enum.auto()


class Job(NamedTuple):
    backend: Backend
    program: RowProgram
    axes: tuple[int, ...]
    tuning: Tuning
    segments: int | None = None  # how many, if the rows are segments, which only the CPU takes


def run(job: Job, operands: Tile, capability: str | None = None, interpret: bool = False) -> Tile:
    """The outputs of the job's program. `capability` is that of the GPU, if it is known."""
    if job.segments:
        from jaxact_kernels.cpu import segments

        return segments.run(job.program, operands, job.axes[0], job.segments, job.tuning)
    if job.backend is Backend.CPU:
        from jaxact_kernels.cpu import kernel as cpu

        return cpu.run(job.program, operands, job.axes, job.tuning)
    rows = Rows(operands, job.axes)
    # With 64-bit types on, Python numbers would bring them into the kernels.
    with jax.enable_x64(False):
        if job.backend is Backend.GPU:
            from jaxact_kernels.gpu import kernel as gpu

            return gpu.run(job.program, rows, job.tuning, capability, interpret)
        from jaxact_kernels.tpu import kernel as tpu

        return tpu.run(
            dataclasses.replace(job.program, log=series.log), rows, job.tuning, interpret
        )
