"""Times the kernels under each candidate tuning, on the accelerator that is present."""

import argparse
import math
import pathlib
import time
from collections.abc import Sequence
from typing import Any

import jax

from jaxact_benchmarks import cases, harness, report, routes
from jaxact_benchmarks.compiling import compile_soon
from jaxact_benchmarks.functions import FUNCTIONS, HEADLINE
from jaxact_kernels.tuning import Tuning, tuning

CANDIDATES: dict[str, list[dict[str, Any]]] = {
    "gpu": [{}, {"step_bytes": 64}, {"step_bytes": 256}, {"resident": False}, {"blocks": 4096}],
    "tpu": [{}, {"block_elements": 2**16}, {"block_elements": 2**20}, {"resident": False}],
}
# Untried on a card, so it runs apart, where a hang costs no other result.
CLUSTERS = [{}, {"cluster": 8}]


def prepare(case: cases.Case, candidates: Sequence[dict[str, Any]], route: str) -> harness.Prepared:
    program = case.program(FUNCTIONS[case.function].ours, implementation=route)
    prepared, types = harness.prepare(case, {}), jax.eval_shape(case.inputs)
    for changes in candidates:
        name = ", ".join(f"{key}={value}" for key, value in changes.items()) or "default"
        token = tuning.set(Tuning(**changes))
        prepared.programs[name] = compile_soon(program, types)
        tuning.reset(token)
    return prepared


def sweep(
    chosen: Sequence[cases.Case],
    path: pathlib.Path,
    candidates: Sequence[dict[str, Any]],
    deadline: float = math.inf,
) -> list[report.Record]:
    """A record for each case and candidate. Each result is checked before it is timed."""
    in_time = harness.until(deadline, chosen, "tuning")
    prepared = (prepare(case, candidates, "pallas") for case in in_time)
    return harness.measure_all(prepared, path, seconds=0.0)


def tuning_cases(elements: int, widths: Sequence[int]) -> list[cases.Case]:
    """The passes in which the headline functions run a kernel of their own."""
    grid = cases.grid(HEADLINE[:2], elements, widths)
    return [case for case in grid if case.function == "softmax" or case.direction == "forward"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m jaxact_benchmarks.tune", description=__doc__)
    parser.add_argument(
        "--clusters", action="store_true", help="try the one-read softmax over a cluster of blocks"
    )
    parser.add_argument("--minutes", type=float, default=math.inf)
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("results"))
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes
    if jax.default_backend() not in CANDIDATES:
        raise SystemExit("Tuning needs a GPU or a TPU, and JAX sees only a CPU.")
    if obstacle := routes.kernel_obstacle():
        print(f"There is nothing to tune: {obstacle}.")
        return
    chosen = tuning_cases(
        cases.default_elements(),
        (131072, 262144) if arguments.clusters else (131072, 32768, 50257, 4096),
    )
    if arguments.clusters:
        name, candidates, chosen = (
            "clusters",
            CLUSTERS,
            [case for case in chosen if case.function == "softmax"],
        )
    else:
        name, candidates = "tuning", CANDIDATES[jax.default_backend()]
    records = sweep(chosen, arguments.output / f"{name}.json", candidates, deadline=deadline)
    print(
        f"Milliseconds on {report.device_name()}", report.table(report.by_case(records)), sep="\n"
    )


if __name__ == "__main__":
    main()
