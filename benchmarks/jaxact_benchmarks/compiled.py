"""Bytes moved, registers, spills and temporary memory on a GPU, from the compiled programs.

Needs no GPU, only the `compile` extra. Nothing here is a timing.
"""

import argparse
import itertools
import math
import pathlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from tqdm.auto import tqdm

from jaxact_benchmarks import offline_gpu, programs, report, whole_programs
from jaxact_benchmarks.cases import PASSES, Case
from jaxact_benchmarks.functions import FUNCTIONS, WITH_KERNELS
from jaxact_benchmarks.offline_gpu import MachineCode, compile_for
from jaxact_benchmarks.traffic import bytes_moved
from jaxact_kernels.gpu.plan import SHARED_MEMORY

ROWS = 4096
WIDTHS = (256, 4096, 50257, 131072)
WIDE_COLUMNS = 32768
_MESH_DEVICES = 4


def cost(
    case: Case, function: Callable[..., Any], chip: str = "h100", **keywords: Any
) -> tuple[float, float, list[MachineCode]]:
    """Bytes moved and temporary memory in multiples of the logits' size, and the kernels."""
    compiled, kernels = compile_for(
        case.program(function, **keywords), [jax.eval_shape(case.inputs)], chip
    )
    temporary = compiled.memory_analysis().temp_size_in_bytes
    return (
        bytes_moved(compiled, kernels) / case.logits_bytes,
        temporary / case.logits_bytes,
        kernels,
    )


def program_traffic(program: programs.Program, chip: str) -> dict[str, float]:
    """The bytes that one device moves with each library, over its share of bfloat16 logits."""
    devices = offline_gpu.devices(chip, _MESH_DEVICES if program.specs else 1)
    arguments: Any = jax.eval_shape(program.arguments)
    if program.specs:
        placed = zip(arguments, whole_programs.shardings(program, devices), strict=True)
        arguments = [each.update(sharding=sharding) for each, sharding in placed]
    size = 2 * math.prod(program.logits) / len(devices)
    return {
        name: bytes_moved(
            *compile_for(whole_programs.with_library(program, library), [arguments], chip)
        )
        / size
        for name, library in whole_programs.LIBRARIES.items()
    }


def _whole_programs(chip: str) -> Iterator[report.Record]:
    wide_ratios = []
    for name, program in tqdm(programs.ON_ACCELERATOR.items(), "whole programs"):
        moved = program_traffic(program, chip)
        ratio = moved["jaxact"] / moved["peer"]
        wide_ratios += [ratio] * (program.logits[-1] >= WIDE_COLUMNS)
        yield {"program": name} | moved | {"ratio": ratio}
    title = f"geometric mean from {WIDE_COLUMNS} columns"
    yield {"program": title, "ratio": statistics.geometric_mean(wide_ratios)}


def _single_call(case: Case, chip: str) -> report.Record:
    function = FUNCTIONS[case.function]
    moved, temporary, _ = cost(case, function.ours, chip)
    peer_moved, peer_temporary, _ = cost(case, function.peer, chip)
    row: report.Record = {"function": case.function, "columns": case.shape[-1]}
    row |= {"dtype": case.dtype, "pass": case.direction}
    row |= {"moved": round(moved, 1), "peer moved": round(peer_moved, 1)}
    if _has_kernels(chip):
        row["kernel moved"] = round(cost(case, function.ours, chip, implementation="pallas")[0], 1)
    return row | {"temporary": round(temporary, 1), "peer temporary": round(peer_temporary, 1)}


def _has_kernels(chip: str) -> bool:
    return ".".join(map(str, offline_gpu.CHIPS[chip].capability)) in SHARED_MEMORY


def _inner_loops(chip: str) -> Iterator[report.Record]:
    for function, width, dtype in itertools.product(
        ("softmax", "logsumexp"), (32768, 50257, 262144), ("float32", "bfloat16")
    ):
        case = Case(function, (ROWS, width), dtype, "forward")
        _, _, (kernel,) = cost(case, FUNCTIONS[function].ours, chip, implementation="pallas")
        loads = sum(name == "LDG.E.128" for name in kernel.loops[0])
        elements, blocks = loads * 16 // jnp.dtype(dtype).itemsize, kernel.resident_blocks(chip)
        yield {
            "function": function,
            "columns": width,
            "dtype": dtype,
            "registers": kernel.registers,
            "spilled": kernel.spilled_bytes,
            "warps per SM": 4 * blocks,
            "KB in flight per SM": blocks * 128 * loads * 16 // 1024,
            "instructions per element": round(sum(map(len, kernel.loops)) / elements, 1),
        }


def main() -> None:
    parser = argparse.ArgumentParser("python -m jaxact_benchmarks.compiled", description=__doc__)
    parser.add_argument(
        "--functions", nargs="*", choices=FUNCTIONS, default=WITH_KERNELS[:5], metavar="NAME"
    )
    parser.add_argument("--chip", choices=offline_gpu.CHIPS, default="h100")
    parser.add_argument("--widths", nargs="+", type=int, default=WIDTHS)
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("results"))
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    chosen = [
        Case(function, (ROWS, width), dtype, direction)
        for function in arguments.functions
        for direction in PASSES
        for dtype in ("float32", "bfloat16")
        for width in arguments.widths
    ]
    chip = arguments.chip
    tables = {
        "Whole programs: bytes moved, over the logits' size in bfloat16": list(
            _whole_programs(chip)
        ),
        "Single calls: bytes moved and temporary memory, over the logits' size": [
            _single_call(case, chip) for case in tqdm(chosen, "single calls")
        ],
        "The kernels' inner loops": list(_inner_loops(chip))
        if chosen and _has_kernels(chip)
        else [],
    }
    compiler = f"compiled for an {offline_gpu.CHIPS[chip].kind} by JAX {jax.__version__}"
    for title, rows in tables.items():
        if rows:
            print(f"\n{title} ({compiler})", report.table(rows), sep="\n")
    report.save(
        arguments.output / "compiled.json", [row for rows in tables.values() for row in rows]
    )


if __name__ == "__main__":
    main()
