"""Checking and timing several spellings of one step against the peer's."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxact_benchmarks import report, roughness
from jaxact_benchmarks.compiling import compile_soon, wait_for_compilers
from jaxact_benchmarks.timing import time_programs


@jax.jit
def relative_error(found: Any, expected: Any) -> jax.Array:
    def error(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = (jnp.where(b == -jnp.inf, 0, each).astype(jnp.float32) for each in (a, b))
        return jnp.linalg.norm((a - b).ravel()) / jnp.linalg.norm(b.ravel())

    return jnp.stack(jax.tree.leaves(jax.tree.map(error, found, expected))).max()


def require_agreement(error: jax.Array, tolerance: float) -> None:
    """Raises unless a relative error against a peer is within what this chip explains."""
    if not error <= tolerance + roughness.peer_error():
        raise ValueError(f"wrong result: relative error {error:.1e}")


class Comparison(NamedTuple):
    arguments: Any  # a jitted function that makes them
    steps: Mapping[str, Callable[[Any], Any]]  # one is named "peer"
    tolerance: float


class Prepared(NamedTuple):
    """A comparison whose programs are being compiled."""

    arguments: Future[Any]
    steps: dict[str, Future[Any]]
    tolerance: float


def prepare(comparison: Comparison) -> Prepared:
    types = comparison.arguments.eval_shape()
    steps = {name: compile_soon(step, types) for name, step in comparison.steps.items()}
    return Prepared(compile_soon(comparison.arguments), steps, comparison.tolerance)


def measure(prepared: Prepared, seconds: float) -> report.Record:
    """The milliseconds of each step that agrees with the peer, and an "error" for the others."""
    wait_for_compilers()
    arguments = prepared.arguments.result()()
    expected = prepared.steps["peer"].result()(arguments)
    working, errors = {}, []
    for name, compiled in prepared.steps.items():
        try:
            step = compiled.result()
            if name != "peer":
                require_agreement(relative_error(step(arguments), expected), prepared.tolerance)
            working[name] = step
        except Exception as error:
            errors.append(f"{name}: {report.describe(error)}")
    del expected
    times = time_programs(working, arguments, seconds, warm=True)
    return as_record({name: 1e3 * each for name, each in times.items()}, errors)


def as_record(milliseconds: Mapping[str, float], errors: Sequence[str]) -> report.Record:
    record: report.Record = dict(milliseconds)
    if {"jaxact", "peer"} <= set(record):
        record["speed-up"] = record["peer"] / record["jaxact"]
    return record | ({"error": "; ".join(errors)} if errors else {})
