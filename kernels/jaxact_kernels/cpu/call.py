"""Calling a kernel, through XLA's foreign function interface."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxact_kernels.cpu import compiler
from jaxact_kernels.cpu.handler import Schedule
from jaxact_kernels.maths.online import merge_parts
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.precision import widen
from jaxact_kernels.maths.program import RowProgram

# Graph nodes are compared by identity, so two threads must not each make their own.
one_at_a_time = threading.Lock()


class KernelCall(NamedTuple):
    description: compiler.Description
    parameters: Sequence[int]
    tasks: int
    most_threads: int
    outputs: dict[str, jax.ShapeDtypeStruct]
    whole_rows: bool = True  # or else a state has a leading axis, for the parts of the rows

    def run(self, operands: Tile) -> Tile:
        with one_at_a_time:
            kernel = compiler.load(self.description)
        function = jax.ffi.ffi_call(kernel.name, list(self.outputs.values()))
        arguments = [operands[each.name] for each in self.description.inputs]
        return dict(zip(self.outputs, function(*arguments, plan=self.plan(kernel)), strict=True))

    def plan(self, kernel: compiler.Kernel) -> np.ndarray:
        """The call's attribute."""

        def least_bytes(per_row: bool) -> int:
            names = (
                n for n in self.outputs if (n in self.description.steps.row_results) == per_row
            )
            return min(
                (self.outputs[n].size * self.outputs[n].dtype.itemsize for n in names), default=0
            )

        schedule = Schedule(
            tasks=self.tasks,
            most_threads=self.most_threads,
            scratch_bytes=kernel.scratch.total(self.parameters),
            row_output_bytes=least_bytes(per_row=True),
            class_output_bytes=least_bytes(per_row=False),
        )
        return np.concatenate([np.frombuffer(schedule, np.int64), self.parameters])


def run_calls(
    program: RowProgram, operands: Tile, prepare: Callable[[Tile, bool], KernelCall]
) -> Tile:
    """The outputs of `program`. Rows in parts take one call that reduces, and one that emits."""
    call = prepare(operands, program.reduces)
    outputs = call.run(operands)
    if call.whole_rows or not program.reduces:
        return outputs
    row = {name: widen(value)[None] for name, value in operands.items()}
    values = program.finish(row, merge_parts(program, row, outputs, axis=0))
    values = {name: value[0] for name, value in values.items()}
    if not program.class_outputs():
        return values
    return values | prepare(operands | values, False).run(operands | values)
