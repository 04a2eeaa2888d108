"""PyTorch, eager and compiled, on the same cases."""

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch

from jaxact_benchmarks import harness
from jaxact_benchmarks.cases import Case
from jaxact_benchmarks.functions import CORE, FUNCTIONS
from jaxact_benchmarks.report import Record
from jaxact_benchmarks.timing import interleaved

_PAUSE_CYCLES = 20_000_000


def seconds_for(call: Callable[[], Any], seconds: float = 0.1) -> float:
    call()
    if jax.default_backend() == "cpu":
        return interleaved({"call": call}, seconds)["call"]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(11)]
    # The calls queue up behind this pause, so that only the device's time counts, as for JAX.
    torch.cuda._sleep(_PAUSE_CYCLES)
    for event in events:
        call()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1e3


def tensor(array: jax.Array) -> torch.Tensor:
    shared = torch.from_dlpack(array)
    return shared.long() if array.dtype == np.int32 else shared.clone()


def _call(case: Case, function: Callable[..., Any]) -> Callable[[], Any]:
    x, second, _, cotangent = jax.tree.map(tensor, case.inputs())
    arguments = [x.requires_grad_(case.direction == "backward"), *[second] * (second is not None)]

    def call() -> Any:
        value = function(*arguments)
        if case.direction == "forward":
            return value
        return torch.autograd.grad(
            value, x, torch.ones_like(value) if cotangent is None else cotangent
        )

    return call


def run(cases: Sequence[Case], deadline: float, compiled: bool) -> Iterator[Record]:
    name = "torch.compile" if compiled else "torch"
    plain = [case for case in cases if len(case.shape) == 2 and case.axis == -1 and not case.masked]
    if compiled:  # which takes seconds for each case
        plain = [case for case in plain if case.function in CORE]
    for case in harness.until(deadline, plain, name):
        if (function := FUNCTIONS[case.function].torch) is None:
            continue
        function = functools.partial(function, torch)
        torch.compiler.reset()
        try:
            call = _call(case, torch.compile(function, dynamic=False) if compiled else function)
            yield harness.record(case, name, seconds_for(call))
        except Exception as error:
            yield harness.failure(case, name, error)


def head_seconds(*arrays: jax.Array) -> float:
    """Value and gradient of the loss on materialised logits."""
    hidden, weights, labels = map(tensor, arrays)
    moved = hidden.requires_grad_(), weights.requires_grad_()
    return seconds_for(
        lambda: torch.autograd.grad(
            torch.nn.functional.cross_entropy(hidden @ weights, labels), moved
        )
    )
