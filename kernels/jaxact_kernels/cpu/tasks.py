"""The body of a kernel. For each panel, passes over the classes alternate with steps per row."""

import functools
from collections.abc import Sequence
from typing import Any

from jaxact_kernels.cpu import sweep
from jaxact_kernels.cpu.across import sweep_across, transpose_in, transpose_out
from jaxact_kernels.cpu.along import sweep_along
from jaxact_kernels.cpu.builder import Builder, Value
from jaxact_kernels.cpu.handler import RUN_TASKS
from jaxact_kernels.cpu.panel import (
    Buffer,
    Panel,
    Place,
    Scratch,
    ScratchSize,
    Sizes,
    locate,
    whole_array,
)
from jaxact_kernels.cpu.plan import Walk
from jaxact_kernels.cpu.processor import Processor
from jaxact_kernels.cpu.row_values import Reduced, RowValues
from jaxact_kernels.cpu.steps import Pass, Steps

_FURTHEST_PREFETCH = 2**16  # elements; more would push the current row out of the L2


def define_tasks(
    module: Any,
    name: str,
    steps: Steps,
    walk: Walk,
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
    processor: Processor,
) -> tuple[Any, ScratchSize]:
    """Adds the function that runs a range of tasks. Returns it, and the scratch that it needs."""
    builder = Builder(module, name, RUN_TASKS, processor)
    table, parameters, scratch_pointer, first, stop = builder.function.args
    sizes = Sizes(builder, parameters, walk)
    arrays = [whole_array(builder, table, *each, sizes) for each in enumerate([*inputs, *outputs])]
    sources = {each.name: place for each, place in zip(inputs, arrays, strict=False)}
    targets = {each.name: place for each, place in zip(outputs, arrays[len(inputs) :], strict=True)}

    scratch = Scratch(builder, scratch_pointer, sizes, walk)
    in_scratch = {name: scratch.per_class(dtype) for name, dtype in steps.stashes.items()}
    nodes = {
        name: node for each in steps.passes for name, node in (each.loads | each.stores).items()
    }
    if walk.transposed_width:
        for name, place in (sources | targets).items():
            if name in nodes and walk.row_axis in place.strides:
                in_scratch[name] = scratch.per_class(sweep.scratch_dtype(nodes[name].dtype))
    scratch.close_per_class()

    def run_task(task: Value) -> None:
        panel = locate(builder, walk, sizes, task, sources, targets)
        for name in filter(in_scratch.__contains__, sources):
            transpose_in(panel, panel.inputs[name], in_scratch[name], nodes[name])
        _run_passes(panel, steps, scratch, panel.inputs | panel.outputs | in_scratch)
        for name in filter(in_scratch.__contains__, targets):
            transpose_out(panel, in_scratch[name], panel.outputs[name])

    builder.loop(first, stop, 1, run_task)
    builder.ret_void()
    return builder.function, scratch.size


def _run_passes(panel: Panel, steps: Steps, scratch: Scratch, places: sweep.Places) -> None:
    rows = RowValues(panel, scratch)
    run_pass = sweep_along if panel.walk.class_lanes else sweep_across
    costliest = max(steps.passes, key=lambda each: each.cost)
    reduced = None
    for step in steps.passes:
        rows.advance(reduced, step.row_values, {} if step.reductions else steps.row_results)
        used = {name: places[name] for name in step.loads | step.stores if name in places}
        ahead = _to_prefetch(panel, step) if step is costliest else {}
        results = run_pass(panel, scratch, step, used, functools.partial(rows.load, step), ahead)
        reduced = Reduced([each.result for each in step.reductions], results)
    if steps.passes[-1].reductions:
        rows.advance(reduced, (), steps.row_results)


def _to_prefetch(panel: Panel, step: Pass) -> dict[str, Place]:
    """What is needed next. Memory would idle during the pass with the most arithmetic."""
    builder, walk = panel.builder, panel.walk

    def next_panel(place: Place) -> Place:
        if not walk.class_lanes:
            return place.moved(builder, walk.row_axis, panel.rows)
        elements = builder.mul(panel.rows, panel.extents[walk.class_axes[-1]])
        return place.moved(
            builder, walk.class_axes[-1], builder.least(elements, _FURTHEST_PREFETCH)
        )

    # Long runs are left to the processor's own prefetcher, except to read ahead of a whole pass.
    arrays = {} if walk.is_long else dict(panel.outputs)
    if walk.class_lanes or not walk.is_long:
        arrays |= panel.inputs
    return {
        "next " + name: next_panel(place) if name in panel.inputs | step.stores else place
        for name, place in arrays.items()
        if walk.row_axis in place.strides and walk.split_axis in place.strides
    }
