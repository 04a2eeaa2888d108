"""Checking and timing cases. The command and the notebook both run on this."""

import dataclasses
import math
import pathlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from tqdm.auto import tqdm

import jaxact
from jaxact_benchmarks import report
from jaxact_benchmarks.cases import Case, Inputs
from jaxact_benchmarks.functions import FUNCTIONS, WITH_KERNELS
from jaxact_benchmarks.report import Record
from jaxact_benchmarks.timing import time_programs

Program = Callable[[Inputs], Any]


def in_float32(implementation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *others, **keywords: implementation(x.astype(jnp.float32), *others, **keywords)


def contenders(case: Case) -> dict[str, Program]:
    """The default route is "jaxact". Where that could be a kernel, each route is timed too."""
    function = FUNCTIONS[case.function]
    programs = {"jaxact": case.program(function.ours)}
    if jax.default_backend() != "cpu" and case.function in WITH_KERNELS:
        programs |= {
            route: case.program(function.ours, implementation=route) for route in ("xla", "pallas")
        }
    programs["peer"] = case.program(function.peer)
    if function.is_loss and case.dtype != "float32":
        programs["peer, cast up"] = case.program(in_float32(function.peer))
    return programs | {"copy": lambda inputs: -inputs.x}


@jax.jit
def relative_error(found: Any, expected: Any) -> jax.Array:
    def error(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = (jnp.where(b == -jnp.inf, 0, each).astype(jnp.float32) for each in (a, b))
        return jnp.linalg.norm((a - b).ravel()) / jnp.linalg.norm(b.ravel())

    return jnp.stack(jax.tree.leaves(jax.tree.map(error, found, expected))).max()


def checker(case: Case, inputs: Inputs) -> Callable[[Any], None]:
    """Raises unless a result agrees with the peer's, run by XLA on the same values in float32."""

    def widen(value: jax.Array) -> jax.Array:
        return value.astype(jnp.float32) if value.dtype == case.dtype else value

    peer = case.program(FUNCTIONS[case.function].peer)
    expected = jax.jit(lambda inputs: peer(jax.tree.map(widen, inputs)))(inputs)
    tolerance = max(1e-4, 2 * float(jnp.finfo(case.dtype).eps))

    def check(found: Any) -> None:
        if not (error := float(relative_error(found, expected))) <= tolerance:
            raise ValueError(f"wrong result: relative error {error:.1e}")

    return check


def record(case: Case, contender: str, seconds: float) -> Record:
    moved = 2 * case.logits_bytes if contender == "copy" else case.useful_bytes
    return dataclasses.asdict(case) | {
        "contender": contender,
        "ms": seconds * 1e3,
        "GB/s": moved / seconds / 1e9,
    }


def failure(case: Case, contender: str, error: Exception) -> Record:
    message = f"{type(error).__name__}: {str(error)[:300]}"
    tqdm.write(f"{contender} failed on {case}: {message}")
    return dataclasses.asdict(case) | {"contender": contender, "error": message}


def measure(case: Case, programs: dict[str, Program], seconds: float) -> Iterator[Record]:
    """A record for each program. One that fails to compile, or is wrong, is reported, not timed."""
    inputs = case.inputs()
    check, working = checker(case, inputs), {}
    for name, program in programs.items():
        jitted = jax.jit(program)
        try:
            outputs = jax.block_until_ready(jitted(inputs))
            if not name.startswith(("peer", "copy")):
                check(outputs)
            working[name] = jitted
        except Exception as error:
            yield failure(case, name, error)
    for name, elapsed in time_programs(working, inputs, seconds, warm=True).items():
        yield record(case, name, elapsed)


def until(deadline: float, cases: Sequence[Case], title: str) -> Iterator[Case]:
    """The cases, with a progress bar, while the monotonic clock is short of `deadline`."""
    for done, case in enumerate(tqdm(cases, title)):
        if time.monotonic() > deadline:
            tqdm.write(f"Out of time: {len(cases) - done} cases were not measured.")
            return
        yield case


def run(
    cases: Sequence[Case],
    path: pathlib.Path,
    seconds: float = 0.1,
    deadline: float = math.inf,
) -> list[Record]:
    """Measures the cases, and saves the JSON after each."""
    records: list[Record] = []
    for case in until(deadline, cases, report.device_name()):
        records += measure(case, contenders(case), seconds)
        report.save(path, records)
    return records


def best_setting(records: Sequence[Record]) -> str:
    """The value of JAXACT_IMPLEMENTATION with the least time over the cases with kernels."""
    rows = [row for row in report.by_case(records) if "xla" in row]
    if not rows:
        return "auto"
    settings: dict[str, jaxact.Implementation] = {
        "jaxact": "auto",
        "xla": "xla",
        "pallas": "pallas",
    }
    costs = {
        name: sum(math.log(row.get(name, math.inf)) for row in rows) / len(rows)
        for name in settings
    }
    costs["jaxact"] -= 0.02  # within noise, the default stays
    return settings[min(costs, key=costs.__getitem__)]
