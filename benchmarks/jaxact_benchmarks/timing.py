"""Seconds for one call, on each kind of device."""

import collections
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

_LEAST_REPEATS = 5
RESULTS_HELD_ON_GPU = _LEAST_REPEATS  # the profiler keeps that of every repeat
_PATIENCE_SECONDS = 20  # calls this slow are steady enough without the repeats
_BURST = 4
_SLOW_CALL_SECONDS = 0.2  # too long for what ran before to matter
_QUEUED_CALLS = 20
_QUEUED_SECONDS = 0.05  # long enough to hide the wait at the end of a burst
_QUEUED_BYTES = 2**31  # of results, which are allocated as their calls are queued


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
    calls = round(min(_QUEUED_CALLS, max(2, _QUEUED_SECONDS / _seconds(lambda: program(inputs)))))
    result_bytes = sum(each.nbytes for each in jax.tree.leaves(program(inputs)))
    most_queued = max(2, _QUEUED_BYTES // result_bytes)

    def burst() -> Any:
        queue: collections.deque[Any] = collections.deque()
        for _ in range(calls):
            if len(queue) == most_queued:
                jax.block_until_ready(queue.popleft())
            queue.append(program(inputs))
        return queue.pop()

    return interleaved({"burst": burst}, 0.0)["burst"] / calls
