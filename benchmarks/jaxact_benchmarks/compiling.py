"""Compiling many programs at once. On an accelerator, that is where a benchmark's time goes."""

import concurrent.futures
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax

_threads = concurrent.futures.ThreadPoolExecutor(os.cpu_count())
_pending: list[Future[Any]] = []


def compile_soon(function: Callable[..., Any], *types: Any) -> Future[Any]:
    """The executable, or the error. It is lowered at once, under the settings now in force."""
    try:
        # A new function, so that no earlier lowering with other settings is reused.
        lowered = jax.jit(lambda *arguments: function(*arguments)).lower(*types)
    except Exception as error:
        failed: Future[Any] = Future()
        failed.set_exception(error)
        return failed
    _pending.append(_threads.submit(lowered.compile))
    return _pending[-1]


def wait_for_compilers() -> None:
    """Call this before timing: they take processor time, and try out kernels on the device."""
    concurrent.futures.wait(_pending)
    _pending.clear()
