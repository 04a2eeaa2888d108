"""Checking and timing cases. The command and the notebook both run on this."""

import dataclasses
import itertools
import math
import pathlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from tqdm.auto import tqdm

from jaxact_benchmarks import report, routes
from jaxact_benchmarks.cases import Case, Inputs
from jaxact_benchmarks.comparison import relative_error, require_agreement
from jaxact_benchmarks.compiling import compile_soon, wait_for_compilers
from jaxact_benchmarks.functions import FUNCTIONS
from jaxact_benchmarks.report import Record
from jaxact_benchmarks.timing import time_programs

Program = Callable[[Inputs], Any]
_CASES_COMPILED_TOGETHER = 12


def in_float32(implementation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *others, **keywords: implementation(x.astype(jnp.float32), *others, **keywords)


def contenders(case: Case) -> dict[str, Program]:
    """The default route is "jaxact". Where the chip has a kernel for the case, it is timed too."""
    function = FUNCTIONS[case.function]
    programs = routes.with_alternatives(case.program(function.ours), jax.eval_shape(case.inputs))
    programs["peer"] = case.program(function.peer)
    if function.is_loss and case.dtype != "float32":
        programs["peer, cast up"] = case.program(in_float32(function.peer))
    return programs | {"copy": lambda inputs: -inputs.x}


class Prepared(NamedTuple):
    """A case whose programs are being compiled."""

    case: Case
    inputs: Future[Any]
    error: Future[Any]  # of a result, against the peer's on the same values in float32
    programs: dict[str, Future[Any]]


def prepare(case: Case, programs: dict[str, Program]) -> Prepared:
    function, types = FUNCTIONS[case.function], jax.eval_shape(case.inputs)

    def widen(value: jax.Array) -> jax.Array:
        return value.astype(jnp.float32) if value.dtype == case.dtype else value

    def error(found: Any, inputs: Inputs) -> jax.Array:
        return relative_error(found, case.program(function.peer)(jax.tree.map(widen, inputs)))

    results = jax.eval_shape(case.program(function.ours), types)
    compiled = {name: compile_soon(program, types) for name, program in programs.items()}
    return Prepared(case, compile_soon(case.inputs), compile_soon(error, results, types), compiled)


def record(case: Case, contender: str, seconds: float) -> Record:
    moved = 2 * case.logits_bytes if contender == "copy" else case.useful_bytes
    return dataclasses.asdict(case) | {
        "contender": contender,
        "ms": seconds * 1e3,
        "GB/s": moved / seconds / 1e9,
    }


def failure(case: Case, contender: str, error: Exception) -> Record:
    message = report.describe(error)
    tqdm.write(f"{contender} failed on {case}: {message}")
    return dataclasses.asdict(case) | {"contender": contender, "error": message}


def measure(prepared: Prepared, seconds: float) -> Iterator[Record]:
    """A record for each program. One that fails or is wrong is reported, and the run goes on."""
    wait_for_compilers()
    case, working = prepared.case, {}
    tolerance = max(1e-4, 2 * float(jnp.finfo(case.dtype).eps))
    for name, compiled in prepared.programs.items():
        try:
            inputs, program = prepared.inputs.result()(), compiled.result()
            outputs = jax.block_until_ready(program(inputs))
            if not name.startswith(("peer", "copy")):
                require_agreement(prepared.error.result()(outputs, inputs), tolerance)
            del outputs
            working[name] = program
        except Exception as problem:
            yield failure(case, name, problem)
    try:
        times = time_programs(working, inputs, seconds, warm=True) if working else {}
    except Exception as problem:
        yield from (failure(case, name, problem) for name in working)
    else:
        yield from (record(case, name, elapsed) for name, elapsed in times.items())


def until(deadline: float, cases: Sequence[Case], title: str) -> Iterator[Case]:
    """The cases, with a progress bar, while the monotonic clock is short of `deadline`."""
    for done, case in enumerate(tqdm(cases, title)):
        if time.monotonic() > deadline:
            tqdm.write(f"Out of time: {len(cases) - done} cases were not measured.")
            return
        yield case


def measure_all(
    prepared: Iterator[Prepared], path: pathlib.Path, seconds: float = 0.1
) -> list[Record]:
    """Measures the cases a batch at a time, and saves the JSON after each."""
    records: list[Record] = []
    while batch := list(itertools.islice(prepared, _CASES_COMPILED_TOGETHER)):
        records += (record for each in batch for record in measure(each, seconds))
        report.save(path, records)
    return records


def run(
    cases: Sequence[Case],
    path: pathlib.Path,
    seconds: float = 0.1,
    deadline: float = math.inf,
) -> list[Record]:
    in_time = until(deadline, cases, report.device_name())
    return measure_all((prepare(case, contenders(case)) for case in in_time), path, seconds)
