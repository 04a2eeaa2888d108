"""Checks and times jaxact beside jax.nn, optax, PyTorch and a copy, on the device at hand."""

import argparse
import importlib.util
import math
import os
import pathlib
import time

import jax

from jaxact_benchmarks import cases, harness, plot, report, whole_programs
from jaxact_benchmarks.functions import CORE, FUNCTIONS

_GPU_MINUTES = 7.0


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m jaxact_benchmarks", description=__doc__)
    parser.add_argument(
        "--functions",
        nargs="+",
        choices=FUNCTIONS,
        default=list(FUNCTIONS),
        metavar="NAME",
        help=", ".join(FUNCTIONS),
    )
    parser.add_argument("--widths", nargs="+", type=int, help="columns of the grid")
    parser.add_argument(
        "--seed", type=int, default=0, help="of the widths that a CPU adds to its grid"
    )
    parser.add_argument("--elements", type=int, help="logits in each case")
    parser.add_argument(
        "--sweep",
        type=int,
        metavar="SEED",
        help="time masks, axes, vmap and random shapes, not the grid",
    )
    parser.add_argument(
        "--minutes", type=float, help=f"start no case after this (on a GPU, {_GPU_MINUTES:.0f})"
    )
    parser.add_argument(
        "--torch",
        choices=["compiled", "eager", "no"],
        default="compiled",
        help="how much of PyTorch to time, if it is installed",
    )
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("results"))
    return parser.parse_args()


def _core(row: report.Record) -> report.Record | None:
    is_drawn = jax.default_backend() == "cpu" and row["shape"][-1] not in cases.CPU_WIDTHS
    return {"widths": "other" if is_drawn else "grid"} if row["function"] in CORE else None


def main() -> None:
    start, arguments = time.monotonic(), _arguments()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room too
    allowed = 60 * (
        arguments.minutes or (_GPU_MINUTES if jax.default_backend() == "gpu" else math.inf)
    )
    elements = arguments.elements or cases.default_elements()
    if arguments.sweep is None:
        name, chosen = (
            "grid",
            cases.grid(arguments.functions, elements, arguments.widths, arguments.seed),
        )
    else:
        name, chosen = "sweep", cases.sweep(arguments.functions, elements, arguments.sweep)
    path = arguments.output / f"{name}.json"

    with_torch = (
        arguments.torch != "no"
        and importlib.util.find_spec("torch")
        and jax.default_backend() != "tpu"
    )
    records = harness.run(chosen, path, deadline=start + allowed * (0.7 if with_torch else 1.0))
    if with_torch:
        from jaxact_benchmarks import pytorch

        for compiled in [False, True][: 1 + (arguments.torch == "compiled")]:
            for record in pytorch.run(chosen, start + allowed, compiled):
                records.append(record)
                report.save(path, records)

    print(
        f"Milliseconds on {report.device_name()}", report.table(report.by_case(records)), sep="\n"
    )
    print(
        "\nSpeed-up of jaxact, as geometric means", report.table(report.summary(records)), sep="\n"
    )
    if name == "grid":
        print(
            f"\nTogether: {', '.join(CORE)}", report.table(report.summary(records, _core)), sep="\n"
        )
        plot.bandwidth(records).savefig(path.with_suffix(".png"), dpi=80)
    failed = any("error" in record and record["contender"] == "jaxact" for record in records)
    if name == "grid" and len(arguments.functions) == len(FUNCTIONS):
        failed |= not whole_programs.report_all(arguments.output)
    print(f"\nSaved in {arguments.output}/")
    if failed:
        raise SystemExit("jaxact's default route failed; see above.")


if __name__ == "__main__":
    main()
