"""A row program as graphs: its passes over the classes, and its values per row."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from jaxact_kernels.cpu.elementary import FUNCTIONS
from jaxact_kernels.cpu.graph import Node, apply, constant, in_order, provided, where
from jaxact_kernels.cpu.tracing import exp_of_gap_p, expm1_of_gap, row_maximum, trace
from jaxact_kernels.maths.precision import working_dtype
from jaxact_kernels.maths.program import RowProgram

_FUNCTION_COST = 13  # the instructions in an exponential, which repay storing its result


class Input(NamedTuple):
    name: str
    dtype: np.dtype
    per_class: bool

    @property
    def node(self) -> Node:
        widened = self.dtype if self.dtype.kind in "bi" else working_dtype(self.dtype)
        return provided(self.name, widened, self.per_class)


class Reduction(NamedTuple):
    term: Node
    result: Node
    is_sum: bool  # or else a maximum
    identity: Node

    @property
    def so_far(self) -> Node:
        return provided(self.result.detail + " so far", self.term.dtype, per_class=True)

    @property
    def updated(self) -> Node:
        """`so_far` with the term taken in."""
        if not self.is_sum:
            return where(self.term > self.so_far, self.term, self.so_far)
        if self.term.operation == "select" and self.term.per_class:
            # Skipping a zero is one masked addition.
            condition, if_true, if_false = self.term.operands
            if if_false is self.identity:
                return where(condition, self.so_far + if_true, self.so_far)
            if if_true is self.identity:
                return where(apply("not", condition), self.so_far + if_false, self.so_far)
        return self.so_far + self.term


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    """One visit to every class of a row."""

    reductions: tuple[Reduction, ...]
    stores: dict[str, Node]  # by the name of an output or of a stash
    loads: dict[str, Node]  # by the name of an input or of a stash
    row_values: tuple[Node, ...]  # what it needs that is the same for the whole row
    cost: int  # operations for each class

    @property
    def unroll(self) -> int:
        """How many vectors to work on at once."""
        return 4 if self.cost < 60 else 2 if self.cost < 120 else 1


@dataclasses.dataclass(frozen=True, eq=False)
class Steps:
    passes: tuple[Pass, ...]
    row_results: dict[str, Node]
    stashes: dict[str, np.dtype]


COLUMN = provided("column", np.int32, per_class=True)


@functools.cache
def steps_of(
    program: RowProgram,
    inputs: tuple[Input, ...],
    reduce: bool,
    whole: bool,
    may_stash: bool = True,
) -> Steps:
    """The program's reduction if `reduce`, its `emit` if not, and both if rows are `whole`.

    A reduction of part of a row returns its state, where a whole one returns its row outputs.
    """
    program = dataclasses.replace(program, exp=exp_of_gap_p.bind, expm1=expm1_of_gap)
    tile = {each.name: each.node for each in inputs} | {"column": COLUMN}
    dtype = np.result_type(*(node.dtype for node in tile.values() if node.dtype.kind == "f"))
    visits: list[tuple[list[Reduction], dict[str, Node]]] = []
    row_results: dict[str, Node] = {}
    with jax.enable_x64(dtype.itemsize == 8):
        if reduce:
            state = {}
            if program.has_peak:
                state["max"], floor = row_maximum(dtype), constant(np.finfo(dtype).min, dtype)
                visits.append(
                    ([Reduction(trace(program.peak, tile), state["max"], False, floor)], {})
                )
            visits.append(([], {}))
            for name, term in trace(program.terms, tile | state).items():
                state[name] = provided("reduced " + name, term.dtype, per_class=False)
                is_sum, zero = name not in program.maxima, constant(0, term.dtype)
                visits[-1][0].append(Reduction(term, state[name], is_sum, zero))
            row_results = state
            if whole:
                tile |= trace(program.finish, tile, state)
                row_results = {name: tile[name] for name in program.row_outputs()}
        if program.class_outputs() and (whole or not reduce):
            visits.append(([], trace(program.emit, tile)))
    passes, stashes = _passes(visits, may_stash)
    return Steps(passes, row_results, stashes)


def _passes(
    visits: list[tuple[list[Reduction], dict[str, Node]]], may_stash: bool
) -> tuple[tuple[Pass, ...], dict[str, np.dtype]]:
    """The passes, each loading the costly values that an earlier one has computed."""
    computed_in: dict[Node, int] = {}
    stashed: dict[Node, str] = {}
    passes: list[Pass] = []

    def is_reused(node: Node) -> bool:
        is_costly = node in computed_in and _cost(in_order([node])) > _FUNCTION_COST
        return may_stash and is_costly and node.dtype.kind == "f"

    for reductions, outputs in visits:
        roots = [*(each.term for each in reductions), *outputs.values()]
        nodes = in_order(roots, lambda node: not node.per_class or is_reused(node))
        loads = {node.detail: node for node in nodes if node.per_class and not node.operands}
        for node in filter(is_reused, nodes):
            name = stashed.setdefault(node, f"stash {len(stashed)}")
            loads[name] = passes[computed_in[node]].stores[name] = node
        per_class = [node for node in nodes if node.per_class]
        row_values = tuple(node for node in nodes if not (node.per_class or node.is_constant))
        cost = _cost(node for node in per_class if node not in stashed)
        computed_in = dict.fromkeys(per_class, len(passes)) | computed_in
        passes.append(Pass(tuple(reductions), dict(outputs), loads, row_values, cost))
    return tuple(passes), {name: node.dtype for node, name in stashed.items()}


def _cost(nodes: Iterable[Node]) -> int:
    """Roughly the instructions that these take for a vector of classes."""
    return sum(_FUNCTION_COST if n.operation in FUNCTIONS else 1 for n in nodes if n.per_class)
