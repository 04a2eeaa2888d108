"""The device memory that the notebook's timings need, from programs compiled for a GPU.

Needs no GPU, only the `compile` extra. It fails if any of them would not fit.
"""

import argparse
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from tqdm.auto import tqdm

from jaxact_benchmarks import elementary, harness, head, offline_gpu, report, whole_programs
from jaxact_benchmarks.comparison import Comparison
from jaxact_benchmarks.notebook import workloads
from jaxact_benchmarks.timing import RESULTS_HELD_ON_GPU

_LIMIT_GIB = 0.75 * 15  # JAX's default share of what a 16 GB T4 offers


def _comparisons() -> Iterator[tuple[str, Comparison]]:
    work = workloads.on_accelerator()
    yield from ((name, whole_programs.as_comparison(p)) for name, p in work.programs.items())
    yield from ((each.name, head.as_comparison(*each, "bfloat16")) for each in work.heads)
    yield from ((f"exp: {n}", each) for n, each in elementary.exp_costs(work.exp_shape).items())
    # All the calls have about as many logits, so those with the most bytes stand for the rest.
    largest = {case.function: case for case in sorted(work.calls, key=lambda c: c.useful_bytes)}
    for name, case in largest.items():
        yield name, Comparison(jax.jit(case.inputs), harness.contenders(case), 0.0)


def _gib(step: Any, types: Any, chip: str) -> float:
    memory = jax.jit(step).lower(offline_gpu.placed(types, chip)).compile().memory_analysis()
    assert memory is not None
    results = RESULTS_HELD_ON_GPU * memory.output_size_in_bytes
    return (memory.argument_size_in_bytes + memory.temp_size_in_bytes + results) / 2**30


def main() -> None:
    command = "python -m jaxact_benchmarks.notebook.memory"
    parser = argparse.ArgumentParser(command, description=__doc__)
    parser.add_argument("--chip", choices=offline_gpu.CHIPS, default="t4")
    chip = parser.parse_args().chip
    jax.config.update("jax_platforms", "cpu")
    # The head sizes its tiles for the default back end.
    with mock.patch("jax.default_backend", return_value="gpu"):
        needs = {
            name: {n: _gib(s, each.arguments.eval_shape(), chip) for n, s in each.steps.items()}
            for name, each in tqdm(list(_comparisons()))
        }
    print(
        f"GiB of arguments, temporaries and held results on a {offline_gpu.CHIPS[chip].kind}",
        report.table([{"case": name} | row for name, row in needs.items()]),
        sep="\n",
    )
    if too_large := [name for name, row in needs.items() if max(row.values()) > _LIMIT_GIB]:
        raise SystemExit(f"These need over {_LIMIT_GIB} GiB: {too_large}")


if __name__ == "__main__":
    main()
