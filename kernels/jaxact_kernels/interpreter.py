"""Pallas's checking interpreters, in a process of their own.

They run JAX programs. Inside the caller's process, those would wait for threads that the
caller's devices hold while they wait for the interpreter.
"""

import atexit
import contextlib
import functools
import gc
import io
import os
import pickle
import subprocess
import sys
import threading
import traceback
from typing import Any

import jax

from jaxact_kernels import backends
from jaxact_kernels.maths.operands import Tile

_one_at_a_time = threading.Lock()


@functools.cache
def _worker() -> subprocess.Popen[bytes]:
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", __name__]
    worker = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
    )
    atexit.register(worker.communicate)
    return worker


def run(job: backends.Job, operands: Tile) -> Tile:
    """The outputs of the job's program. A race or an access out of bounds raises."""
    request = job, jax.device_get(operands)
    with _one_at_a_time:
        worker: Any = _worker()
        try:
            pickle.dump(request, worker.stdin)
            worker.stdin.flush()
            reply = pickle.load(worker.stdout)
            if isinstance(reply, str):
                raise RuntimeError(
                    f"The {job.backend.name} kernel failed in the interpreter:\n{reply}"
                )
            return reply
        except BaseException:
            # An interpreter that has failed keeps broken global state.
            _worker.cache_clear()
            worker.kill()
            raise


def _serve() -> None:
    jax.config.update("jax_disable_most_optimizations", True)  # most of the time goes on compiling
    gc.set_threshold(100_000)  # and much of the rest on collecting what tracing leaves behind
    interpret = jax.jit(functools.partial(backends.run, interpret=True), static_argnums=0)
    while True:
        job, operands = pickle.load(sys.stdin.buffer)
        printed = io.StringIO()
        try:
            with contextlib.redirect_stdout(printed):
                reply = jax.device_get(interpret(job, operands))
        except Exception:
            reply = traceback.format_exc()
        # Before JAX 0.12, a race is only printed.
        raced = "RACE DETECTED" in printed.getvalue()
        pickle.dump(printed.getvalue() if raced else reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        _serve()
