"""Each stage as named jobs. A job compiles, checks and measures one row of the stage's table."""

import functools

import jax

from jaxact_benchmarks import (
    accuracy,
    comparison,
    edge_cases,
    elementary,
    harness,
    head,
    routes,
    tune,
    whole_programs,
)
from jaxact_benchmarks.cases import Case
from jaxact_benchmarks.comparison import Comparison
from jaxact_benchmarks.functions import FUNCTIONS
from jaxact_benchmarks.notebook import workloads
from jaxact_benchmarks.notebook.stages import Jobs
from jaxact_benchmarks.programs import Program
from jaxact_benchmarks.report import Record

_SECONDS = 0.1  # of timing for each contender, on a CPU
_TINY_CHECKS = 3


def _name(case: Case) -> str:
    words = [case.function, f"{case.dtype}{list(case.shape)}"]
    words += ["masked"] * case.masked + ["with gradient"] * (case.direction == "backward")
    return " ".join(words)


def _on_each_route(case: Case) -> dict[str, routes.Step]:
    step = case.program(FUNCTIONS[case.function].ours)
    return routes.with_alternatives(step, jax.eval_shape(case.inputs))


def _edge_case(case: Case) -> Record:
    return edge_cases.check(case, _on_each_route(case))


def _accuracy(function: str) -> Record:
    case = Case(function, accuracy.SHAPE, "float32", "backward")
    steps = _on_each_route(case) | {"peer": case.program(FUNCTIONS[function].peer)}
    return {"order": " / ".join(steps), **accuracy.errors(case, steps)}


def _compared(chosen: Comparison) -> Record:
    return comparison.measure(comparison.prepare(chosen), _SECONDS)


def _whole_program(program: Program) -> Record:
    return _compared(whole_programs.as_comparison(program))


def _head(sizes: workloads.Head) -> Record:
    prepared = comparison.prepare(head.as_comparison(*sizes, "bfloat16"))
    row = comparison.measure(prepared, _SECONDS)
    for name in ("jaxact", "peer"):
        if name in row:
            memory = prepared.steps[name].result().memory_analysis()
            row[f"{name} MiB"] = memory.temp_size_in_bytes / 2**20
    return row


def _as_row(prepared: harness.Prepared) -> Record:
    records = list(harness.measure(prepared, _SECONDS))
    times = {each["contender"]: each["ms"] for each in records if "ms" in each}
    errors = [f"{each['contender']}: {each['error']}" for each in records if "error" in each]
    return comparison.as_record(times, errors) | {"records": records}


def _single_call(case: Case) -> Record:
    return _as_row(harness.prepare(case, harness.contenders(case)))


def _block_sizes(case: Case) -> Record:
    if jax.default_backend() == "cpu":
        return _as_row(tune.prepare(case, tune.CANDIDATES["tpu"], "interpret_tpu"))
    return _as_row(tune.prepare(case, tune.CANDIDATES[jax.default_backend()], "pallas"))


def of(stage: str, size: str) -> Jobs:
    work, job = workloads.here(size), functools.partial
    checks = slice(_TINY_CHECKS if size == "tiny" else None)
    match stage:
        case "edge cases":
            return {_name(case): job(_edge_case, case) for case in edge_cases.cases()[checks]}
        case "chip's functions":
            return {name: job(elementary.accuracy, name) for name in elementary.ELEMENTARY}
        case "accuracy":
            rows_first = sorted(accuracy.MEASURED, key=lambda name: not FUNCTIONS[name].by_rows)
            return {name: job(_accuracy, name) for name in rows_first[checks]}
        case "whole programs":
            return {name: job(_whole_program, each) for name, each in work.programs.items()}
        case "head":
            return {each.name: job(_head, each) for each in work.heads}
        case "cost of exp":
            costs = elementary.exp_costs(work.exp_shape)
            return {name: job(_compared, each) for name, each in costs.items()}
        case "single calls":
            return {_name(case): job(_single_call, case) for case in work.calls}
        case "block sizes":
            can_tune = jax.default_backend() == "cpu" or not routes.kernel_obstacle()
            return {_name(case): job(_block_sizes, case) for case in work.tuned if can_tune}
    raise ValueError(f"There is no stage named {stage!r}.")
