"""The steps between passes, which compute the values that a row has one of."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxact_kernels.cpu import sweep
from jaxact_kernels.cpu.builder import Value
from jaxact_kernels.cpu.graph import Node, in_order
from jaxact_kernels.cpu.instructions import Known, evaluate
from jaxact_kernels.cpu.panel import Panel, Place, Scratch
from jaxact_kernels.cpu.steps import Pass


class Reduced(NamedTuple):
    nodes: list[Node]
    results: sweep.Results


class RowValues:
    """The values that a row has one of. They are computed a vector of rows at a time."""

    def __init__(self, panel: Panel, scratch: Scratch) -> None:
        self._panel, self._scratch = panel, scratch
        self._places: dict[Node, Place] = {}

    def _place(self, node: Node) -> Place | None:
        """Where a pass can load the value. A mask is first copied, to be as wide as the rest."""
        is_operand = node.operation == "input" and node.dtype.kind != "b"
        return self._places.get(node) or (
            self._panel.inputs.get(node.detail) if is_operand else None
        )

    def advance(
        self, reduced: Reduced | None, needed: Sequence[Node], results: dict[str, Node]
    ) -> None:
        """Takes in the last pass's reductions, keeps what is `needed`, and writes `results`."""
        panel, builder, walk = self._panel, self._panel.builder, self._panel.walk
        fresh = reduced.nodes if reduced else []
        # Until the results are written, a later step per row may need any of the reductions.
        wanted = needed if results else dict.fromkeys([*fresh, *needed])
        kept = [node for node in wanted if not self._place(node)]
        if not kept and not results:
            return
        places = {node: self._scratch.per_row(sweep.scratch_dtype(node.dtype)) for node in kept}

        def step(slot: Value, row: Value) -> None:
            known = dict(zip(fresh, reduced.results(slot, row), strict=True)) if reduced else {}
            roots = [*kept, *results.values()]
            for node in in_order(roots, self._places.__contains__):
                place = self._places.get(node) or panel.inputs.get(node.detail)
                if place:
                    value = place.moved(builder, walk.row_axis, row).load(
                        builder, walk.row_axis, walk.row_lanes
                    )
                    known[node] = sweep.as_node(builder, value, node)
            evaluate(builder, roots, [known], walk.row_lanes)
            for node, place in places.items():
                value = sweep.as_scratch(builder, known[node], node)
                place.moved(builder, walk.row_axis, row).store(builder, value)
            for name, node in results.items():
                panel.outputs[name].moved(builder, walk.row_axis, row).store(builder, known[node])

        panel.for_each_row_vector(step)
        self._places |= places

    def load(self, step: Pass, row: Value) -> Known:
        """What `step` needs, laid out as its vectors are."""
        builder, walk = self._panel.builder, self._panel.walk
        axis = walk.class_axes[-1] if walk.class_lanes else walk.row_axis
        known = {}
        for node in step.row_values:
            place = self._place(node)
            assert place is not None
            value = place.moved(builder, walk.row_axis, row).load(
                builder, axis, walk.class_lanes or walk.row_lanes
            )
            known[node] = sweep.as_node(builder, value, node)
        return known
