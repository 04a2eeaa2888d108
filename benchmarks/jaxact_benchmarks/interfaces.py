"""What is not the steady time of one jitted call: eager calls, compilation, scaling and Flax."""

import functools
import multiprocessing
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from tqdm.auto import tqdm

from jaxact_benchmarks import report
from jaxact_benchmarks.cases import Case, default_elements
from jaxact_benchmarks.functions import FUNCTIONS
from jaxact_benchmarks.timing import interleaved, time_programs


def _both(name: str) -> dict[str, Callable[..., Any]]:
    return {"ours": FUNCTIONS[name].ours, "peer": FUNCTIONS[name].peer}


def _eager(name: str) -> dict[str, float]:
    case = Case(name, (8, 10), "float32", "forward")
    x, second, *_ = case.inputs()
    arguments = [x, *[second] * (second is not None), *[-1, None] * FUNCTIONS[name].by_rows]
    calls = {side: functools.partial(f, *arguments) for side, f in _both(name).items()}
    jax.block_until_ready([call() for call in calls.values()])
    return interleaved(calls, 0.1)


def _first_call_seconds(name: str, direction: str, side: str) -> float:
    case = Case(name, (64, 3001), "float32", direction)
    inputs = jax.block_until_ready(case.inputs())
    start = time.perf_counter()
    jax.block_until_ready(jax.jit(case.program(_both(name)[side]))(inputs))
    return time.perf_counter() - start


def _first_call_delay(name: str, direction: str) -> float:
    """Seconds more than the peer's first call takes, each in a process of its own."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        ours, peer = (
            pool.apply(_first_call_seconds, (name, direction, side)) for side in _both(name)
        )
    return ours - peer


def _flax_step(name: str) -> dict[str, float]:
    """The gradient of a dense layer under the function."""
    case = Case(name, (default_elements() // 1000, 1000), "float32", "forward")
    layer, features, inputs = nn.Dense(1000), jnp.ones((case.shape[0], 64)), case.inputs()

    def loss(function: Callable[..., Any], params: Any, inputs: Any) -> jax.Array:
        shift = jnp.asarray(layer.apply(params, features)) / 1024
        outputs = case.program(function)(inputs._replace(x=inputs.x + shift))
        return sum(jnp.sum(each * each) for each in jax.tree.leaves(outputs))  # type: ignore[return-value]

    steps: dict[str, Callable[[Any], Any]] = {
        side: jax.jit(lambda both, f=f: jax.value_and_grad(functools.partial(loss, f))(*both))
        for side, f in _both(name).items()
    }
    return time_programs(steps, (layer.init(jax.random.key(0), features), inputs), 0.2)


def _tenfold(name: str) -> report.Record:
    """Growth in time and in total memory, from an input that is already larger than the caches."""
    costs = []
    for rows in (default_elements() // 1024, 10 * default_elements() // 1024):
        case = Case(name, (rows, 4096), "float32", "forward" if name == "hardmax" else "backward")
        inputs, program = case.inputs(), jax.jit(case.program(FUNCTIONS[name].ours))
        memory: Any = program.lower(inputs).compile().memory_analysis()
        costs.append(
            (
                time_programs({name: program}, inputs, 0.0)[name],
                memory.temp_size_in_bytes + memory.output_size_in_bytes,
            )
        )
    return {
        "10x input: time": costs[1][0] / costs[0][0],
        "10x input: memory": costs[1][1] / costs[0][1],
    }


def main() -> None:
    rows = []
    for name in tqdm(FUNCTIONS):
        times = {"eager call": _eager(name), "Flax step": _flax_step(name)}
        ratios = {title: pair["ours"] / pair["peer"] for title, pair in times.items()}
        ratios["first call, seconds more"] = _first_call_delay(name, "forward")
        ratios["with gradient"] = _first_call_delay(name, "backward")
        rows.append(
            {"function": name} | ratios | (_tenfold(name) if jax.default_backend() == "cpu" else {})
        )
    print(f"jaxact's time over its peer's, on {report.device_name()}", report.table(rows), sep="\n")


if __name__ == "__main__":
    main()
