"""Seconds for one call, on each kind of device."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

_LEAST_REPEATS = 5
_PATIENCE_SECONDS = 20  # calls this slow are steady enough without the repeats
_BURST = 4
_SLOW_CALL_SECONDS = 0.2  # too long for what ran before to matter
_QUEUED_CALLS = 20


def interleaved(calls: Mapping[str, Callable[[], Any]], seconds: float) -> dict[str, float]:
    """Median wall times of calls that have run before, taken in turns to meet the same noise.

    A turn is a short burst whose first call does not count, so that none inherits the caches and
    the freed memory of another.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    begun = time.perf_counter()
    for repeat in itertools.count(1):
        for name, call in calls.items():
            burst = [_seconds(call)]
            while len(burst) < _BURST and burst[0] < _SLOW_CALL_SECONDS:
                burst.append(_seconds(call))
            samples[name] += burst[1:] or burst
        spent = time.perf_counter() - begun
        if spent > _PATIENCE_SECONDS or (
            repeat >= _LEAST_REPEATS and spent >= seconds * len(calls)
        ):
            break
    return {name: statistics.median(times) for name, times in samples.items()}


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def time_programs(
    programs: Mapping[str, Callable[[Any], Any]], inputs: Any, seconds: float, warm: bool = False
) -> dict[str, float]:
    """The time of each jitted program on `inputs`. `warm` says that each has run already."""
    if not warm:
        for program in programs.values():
            jax.block_until_ready(program(inputs))
    if jax.default_backend() == "cpu":
        return interleaved({name: lambda f=f: f(inputs) for name, f in programs.items()}, seconds)
    timer = _on_gpu if jax.default_backend() == "gpu" else _queued
    return {name: timer(program, inputs) for name, program in programs.items()}


def _on_gpu(program: Callable[[Any], Any], inputs: Any) -> float:
    """The time that its kernels ran for, as CUPTI saw it."""
    from jax.experimental.mosaic.gpu import profiler

    timer: Any = profiler.Cupti(finalize=False)
    _, milliseconds = timer.measure(program, iterations=_LEAST_REPEATS)(inputs)
    return statistics.median(milliseconds) / 1e3


def _queued(program: Callable[[Any], Any], inputs: Any) -> float:
    """Calls queued back to back, so that the host's share overlaps the device's."""

    def burst() -> Any:
        for _ in range(_QUEUED_CALLS):
            outputs = program(inputs)
        return outputs

    return interleaved({"burst": burst}, 0.0)["burst"] / _QUEUED_CALLS
