"""Checks and times whole programs with jaxact and with its peers, on the device at hand."""

import argparse
import functools
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding
from tqdm.auto import tqdm

import jaxact
from jaxact_benchmarks import comparison, programs, report, routes
from jaxact_benchmarks.comparison import Comparison
from jaxact_benchmarks.programs import Program

LIBRARIES = {"jaxact": jaxact, "peer": programs.PEERS}


def with_library(program: Program, library: Any) -> Callable[[Any], Any]:
    return lambda arguments: program.run(library, *arguments)


def shardings(program: Program, devices: list[Any]) -> Any:
    """Where the arguments lie: on all the devices if the program is sharded, else on the first."""
    if program.specs is None:
        return jax.sharding.SingleDeviceSharding(devices[0])
    mesh = Mesh(devices, ("x",), axis_types=(AxisType.Auto,))
    return tuple(map(functools.partial(NamedSharding, mesh), program.specs))


def as_comparison(program: Program) -> Comparison:
    arguments = jax.jit(program.arguments, out_shardings=shardings(program, jax.devices()))
    types = arguments.eval_shape()
    steps = routes.with_alternatives(with_library(program, jaxact), types)
    steps["peer"] = with_library(program, programs.PEERS)
    # Some bfloat16 rounding lies between the row function and most results.
    is_rounded = any(each.dtype == "bfloat16" for each in jax.tree.leaves(types))
    return Comparison(arguments, steps, 1e-2 if is_rounded else 2e-3)


def run(chosen: Mapping[str, Program], seconds: float = 1.0) -> list[report.Record]:
    """A record for each program. A failure is reported, and the run goes on."""
    prepared = {
        name: comparison.prepare(as_comparison(program))
        for name, program in tqdm(chosen.items(), "compiling")
    }
    records = []
    for name, each in tqdm(prepared.items(), "whole programs"):
        try:
            records.append({"program": name} | comparison.measure(each, seconds))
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
