"""The kernels' free choices. `python -m jaxact_benchmarks.tune` sweeps the Pallas ones."""

import contextvars
import dataclasses

from jaxact_kernels.cpu.processor import Processor


@dataclasses.dataclass(frozen=True)
class Tuning:
    # GPU
    step_bytes: int = 128  # loaded by each thread before it computes
    blocks: int = 1024  # rows are split until there are this many blocks: about 8 for each SM
    cluster: int = 1  # the most blocks that may hold one row between them
    # Gives the XLA route the spellings for this compute capability on any device, for tests.
    xla_as_on_gpu: str | None = None
    # TPU
    block_elements: int = 2**18  # computed at once: enough to hide the overhead of a step
    # CPU
    panel_elements: int = 2**11  # short rows go together up to this size, which stays in the L1
    whole_elements: int = 2**19  # larger panels are cut into parts
    part_elements: int = 2**15  # the size of those
    thread_elements: int = 2**16  # the least work that repays waking a thread
    processor: Processor | None = None  # if not the host
    # GPU and TPU
    resident: bool = True  # whether a row that fits on chip stays there, to be read only once


# Read when a program is lowered, so a change needs a function that is not compiled yet.
tuning = contextvars.ContextVar("tuning", default=Tuning())  # noqa: B039
