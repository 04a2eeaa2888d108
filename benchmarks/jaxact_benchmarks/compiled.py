"""Bytes moved, registers, spills and temporary memory on an H100, from the compiled programs.

Needs no GPU, only the `compile` extra. Nothing here is a timing.
"""

import argparse
import math
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from tqdm.auto import tqdm

import jaxact
from jaxact_benchmarks import report
from jaxact_benchmarks.cases import PASSES, Case
from jaxact_benchmarks.functions import FUNCTIONS, WITH_KERNELS
from jaxact_benchmarks.harness import in_float32
from jaxact_benchmarks.offline_gpu import MachineCode, compile_for
from jaxact_benchmarks.traffic import bytes_moved

ROWS = 4096
WIDTHS = (1024, 32768, 50257, 131072)


def cost(
    case: Case, function: Callable[..., Any], **keywords: Any
) -> tuple[float, float, list[MachineCode]]:
    """Bytes moved and temporary memory in multiples of the logits' size, and the kernels."""
    compiled, kernels = compile_for(
        case.program(function, **keywords), [jax.eval_shape(case.inputs)]
    )
    temporary = compiled.memory_analysis().temp_size_in_bytes
    return (
        bytes_moved(compiled, kernels) / case.logits_bytes,
        temporary / case.logits_bytes,
        kernels,
    )


def _compare(case: Case) -> report.Record:
    function = FUNCTIONS[case.function]
    moved, temporary, kernels = cost(case, function.ours)
    peer_moved, peer_temporary, _ = cost(case, function.peer)
    row = {
        "function": case.function,
        "columns": case.shape[-1],
        "dtype": case.dtype,
        "pass": case.direction,
    }
    row |= {"moved": round(moved, 1), "peer moved": round(peer_moved, 1)}
    row |= {"temporary": round(temporary, 1), "peer temporary": round(peer_temporary, 1)}
    if function.is_loss and case.dtype != "float32":
        row["peer moved, cast up"] = round(cost(case, in_float32(function.peer))[0], 1)
    if kernels:
        row["registers"] = max(kernel.registers for kernel in kernels)
        row["spilled"] = sum(kernel.spilled_bytes for kernel in kernels)
    return row


def _inner_loops() -> Iterator[report.Record]:
    for function, width, dtype in [
        (function, width, dtype)
        for function in ("softmax", "logsumexp")
        for width in (32768, 50257, 262144)
        for dtype in ("float32", "bfloat16")
    ]:
        (kernel,) = cost(Case(function, (ROWS, width), dtype, "forward"), FUNCTIONS[function].ours)[
            2
        ]
        loads = sum(name == "LDG.E.128" for name in kernel.loops[0])
        elements = loads * 16 // jnp.dtype(dtype).itemsize
        yield {
            "function": function,
            "columns": width,
            "dtype": dtype,
            "registers": kernel.registers,
            "spilled": kernel.spilled_bytes,
            "warps per SM": 4 * kernel.resident_blocks(),
            "KB in flight per SM": kernel.resident_blocks() * 128 * loads * 16 // 1024,
            "instructions per element": round(sum(map(len, kernel.loops)) / elements, 1),
        }


def _with_neighbours() -> Iterator[report.Record]:
    """A kernel cannot fuse with what comes before and after it."""

    def attention(softmax: Callable[..., Any]) -> Callable[..., Any]:
        def attend(scores: jax.Array, mask: jax.Array) -> jax.Array:
            return softmax(jnp.where(mask, scores * 0.125, -1e30)).astype(jnp.bfloat16)

        return attend

    def after_a_cast(softmax: Callable[..., Any]) -> Callable[..., Any]:
        return lambda scores, _: softmax(scores.astype(jnp.float32)).astype(jnp.bfloat16)

    def with_where(softmax: Callable[..., Any]) -> Callable[..., Any]:
        return lambda scores, mask: softmax(scores, where=mask)

    for name, wrap, dtype in [
        ("float32 scores scaled, masked, cast down", attention, "float32"),
        ("bfloat16 cast up, and back", after_a_cast, "bfloat16"),
        ("bfloat16 as it is, with `where`", with_where, "bfloat16"),
    ]:
        for width in (4096, 32768, 131072):
            shape = (32, 128, width)
            arguments = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape[1:], bool)
            size = math.prod(shape) * jnp.dtype(dtype).itemsize
            moved = {
                label: round(bytes_moved(*compile_for(wrap(softmax), arguments)) / size, 1)
                for label, softmax in [("jaxact", jaxact.softmax), ("jax.nn", jax.nn.softmax)]
            }
            yield {"softmax of": name, "columns": width} | moved


def main() -> None:
    parser = argparse.ArgumentParser("python -m jaxact_benchmarks.compiled", description=__doc__)
    parser.add_argument(
        "--functions", nargs="+", choices=FUNCTIONS, default=WITH_KERNELS[:5], metavar="NAME"
    )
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
    tables = {
        "Bytes moved and temporary memory, in multiples of the logits' size": list(
            map(_compare, tqdm(chosen))
        ),
        "Inner loops": list(_inner_loops()),
        "Bytes moved beside neighbouring operations": list(_with_neighbours()),
    }
    for title, rows in tables.items():
        print(
            f"\n{title} (compiled for an H100 by JAX {jax.__version__})",
            report.table(rows),
            sep="\n",
        )
    report.save(
        arguments.output / "compiled.json", [row for rows in tables.values() for row in rows]
    )


if __name__ == "__main__":
    main()
