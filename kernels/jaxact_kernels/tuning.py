"""The kernels' free choices. `python -m jaxact_benchmarks.tune` sweeps them."""

import contextvars
import dataclasses


@dataclasses.dataclass(frozen=True)
class Tuning:
    # GPU
    step_bytes: int = 128  # loaded by each thread before it computes
    blocks: int = 1024  # rows are split until there are this many blocks: about 8 for each SM
    cluster: int = 1  # the most blocks that may hold one row between them
    # TPU
    block_elements: int = 2**18  # the size to aim for: enough to hide a grid step's overhead
    # Both
    resident: bool = True  # whether a row that fits on chip stays there, to be read only once


# Read when a program is lowered, so a change needs a function that is not compiled yet.
tuning = contextvars.ContextVar("tuning", default=Tuning())  # noqa: B039
