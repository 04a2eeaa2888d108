"""The static side of a call to a row function."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jaxact._dispatch.settings import Request


class RowFunction(NamedTuple):
    """A public function, and the narrowest rows for which "auto" gives it the GPU kernel."""

    name: str
    gpu_columns: int = 1024
    gpu_backward_columns: int | None = None  # if they differ


@dataclasses.dataclass(frozen=True)
class Call:
    function: RowFunction
    axes: tuple[int, ...]  # of the classes, counted from the end so that vmap leaves them alone
    request: Request
    axis_name: tuple[Hashable, ...]  # the mapped axes over which the classes are split

    def row_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """`shape` with one value per row."""
        return tuple(1 if axis in self.axes else shape[axis] for axis in range(-len(shape), 0))
