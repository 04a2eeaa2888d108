"""The static side of a call to a row function."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from jaxact._dispatch.settings import Request


class RowFunction(NamedTuple):
    """A public function."""

    name: str
    makes_logits: bool = False  # from a product of its own, so that no caller's step lies between
    may_be_greedy: bool = False  # whether it takes a temperature of 0


@dataclasses.dataclass(frozen=True)
class Call:
    function: RowFunction
    axes: tuple[int, ...]  # of the classes, counted from the end so that vmap leaves them alone
    request: Request
    axis_name: tuple[Hashable, ...]  # the mapped axes over which the classes are split
    segments: int | None = None  # how many, if the rows are segments of the one class axis

    def row_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """`shape` with one value per row."""
        size = self.segments or 1
        return tuple(size if axis in self.axes else shape[axis] for axis in range(-len(shape), 0))
