"""Checks and times whole programs with jaxact and with its peers, on the device at hand."""

import argparse
import functools
import pathlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
from jax.sharding import AxisType, Mesh, NamedSharding
from tqdm.auto import tqdm

import jaxact
from jaxact_benchmarks import programs, report
from jaxact_benchmarks.compiling import compile_soon, wait_for_compilers
from jaxact_benchmarks.harness import relative_error
from jaxact_benchmarks.programs import Program
from jaxact_benchmarks.timing import time_programs

LIBRARIES = {"jaxact": jaxact, "peer": programs.PEERS}


def with_library(program: Program, library: Any) -> Callable[[Any], Any]:
    return lambda arguments: program.run(library, *arguments)


def shardings(program: Program, devices: list[Any]) -> Any:
    """Where the arguments lie: on all the devices if the program is sharded, else on the first."""
    if program.specs is None:
        return jax.sharding.SingleDeviceSharding(devices[0])
    mesh = Mesh(devices, ("x",), axis_types=(AxisType.Auto,))
    return tuple(map(functools.partial(NamedSharding, mesh), program.specs))


class _Prepared(NamedTuple):
    arguments: Future[Any]
    steps: dict[str, Future[Any]]


def _prepare(program: Program) -> _Prepared:
    arguments = jax.jit(program.arguments, out_shardings=shardings(program, jax.devices()))
    types = arguments.eval_shape()
    steps = {n: compile_soon(with_library(program, each), types) for n, each in LIBRARIES.items()}
    return _Prepared(compile_soon(arguments), steps)


def _measure(prepared: _Prepared, seconds: float) -> report.Record:
    """Milliseconds with each library, once their results agree."""
    arguments = prepared.arguments.result()()
    steps = {name: step.result() for name, step in prepared.steps.items()}
    # Some bfloat16 rounding lies between the row function and most results.
    is_rounded = any(each.dtype == "bfloat16" for each in jax.tree.leaves(arguments))
    error = relative_error(*(step(arguments) for step in steps.values()))
    if not error < (1e-2 if is_rounded else 2e-3):
        raise ValueError(f"wrong result: relative error {error:.1e}")
    times = time_programs(steps, arguments, seconds)
    milliseconds = {name: 1e3 * each for name, each in times.items()}
    return milliseconds | {"speed-up": times["peer"] / times["jaxact"]}


def run(chosen: Mapping[str, Program], seconds: float = 1.0) -> list[report.Record]:
    """A record for each program. A failure is reported, and the run goes on."""
    prepared = {name: _prepare(program) for name, program in tqdm(chosen.items(), "compiling")}
    wait_for_compilers()
    records = []
    for name, each in tqdm(prepared.items(), "whole programs"):
        try:
            records.append({"program": name} | _measure(each, seconds))
        except Exception as error:
            records.append({"program": name, "error": report.describe(error)})
    return records


def report_all(output: pathlib.Path) -> bool:
    """Prints and saves the programs that suit the device, and says whether all of them worked."""
    chosen = programs.ON_CPU if jax.default_backend() == "cpu" else programs.ON_ACCELERATOR
    records = run({n: p for n, p in chosen.items() if p.specs is None or jax.device_count() > 1})
    report.save(output / "programs.json", records)
    title = f"\nWhole programs, in milliseconds on {report.device_name()}"
    print(title, report.table(records), sep="\n")
    return not any("error" in record for record in records)


def main() -> None:
    command = "python -m jaxact_benchmarks.whole_programs"
    parser = argparse.ArgumentParser(command, description=__doc__)
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("results"))
    if not report_all(parser.parse_args().output):
        raise SystemExit("A program failed; see above.")


if __name__ == "__main__":
    main()
