"""Routes, inputs and comparisons that the test files share."""

import contextlib
import dataclasses
import functools
import inspect
import os
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxact
from jaxact_kernels.cpu.processor import Processor, host
from jaxact_kernels.tuning import tuning

needs_gpu_kernels = pytest.mark.skipif(
    jax.__version_info__ < (0, 11, 2),
    reason=f"the GPU kernels need JAX 0.11.2 or later, and this is {jax.__version__}",
)
needs_nnx = pytest.mark.skipif(
    jax.__version_info__ >= (0, 12, 2), reason="flax.nnx needs JAX below 0.12.2"
)
RUNS_ALL = bool(os.environ.get("JAXACT_TEST_ALL"))
ON_ACCELERATOR = jax.default_backend() != "cpu"
on_cpu_only = pytest.mark.skipif(ON_ACCELERATOR, reason="tests the CPU kernel")
merges_in_a_tree = pytest.mark.skipif(
    bool(os.environ.get("JAXACT_TEST_XLA_AS_ON_GPU")),
    reason="a CPU runs the GPU's reduction in sequence, which loses digits on a long row",
)
INTERPRETERS = [pytest.param("interpret_gpu", marks=needs_gpu_kernels), "interpret_tpu"]
KERNEL_ROUTES = ["pallas"] if ON_ACCELERATOR else INTERPRETERS
ROUTES = ["xla", "pallas"] if ON_ACCELERATOR else ["xla", "llvm"]
# The interpreters are slow. They always run the kernels' own tests, and on request all the others.
if RUNS_ALL and not ON_ACCELERATOR:
    ROUTES += INTERPRETERS
DTYPES = ["float32", "bfloat16", "float16"]
# For tests of the maths, which unoptimised machine code checks as well, in half the time.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
EPS = float(np.finfo(np.float32).eps)


def _array(values, dtype):
    return jax.device_put(np.asarray(values).astype(dtype))


def normal(seed, shape, dtype="float32", scale=3.0):
    return _array(np.random.default_rng(seed).normal(size=shape) * scale, dtype)


def uniform(seed, shape, dtype="float32", low=0.0, high=1.0):
    return _array(np.random.default_rng(seed).uniform(low, high, size=shape), dtype)


def integers(seed, shape, high):
    return _array(np.random.default_rng(seed).integers(high, size=shape), "int32")


def f64(value):
    return np.asarray(value).astype(np.float64)


def assert_close(actual, expected, ulps=8, noise=0):
    """Within `ulps` of float32, or one of a narrower dtype, in every element.

    `noise` allows that many more float32 ULP of the array's largest finite element, for results
    that are sums of terms of both signs.
    """
    for got, want in zip(
        jax.tree.leaves(actual), jax.tree.leaves(expected, is_leaf=_is_numbers), strict=True
    ):
        info, want = jnp.finfo(got.dtype), f64(want)
        assert got.shape == want.shape
        relative = float(info.eps) * (ulps if info.bits >= 32 else 1)
        largest = np.abs(want[np.isfinite(want)]).max(initial=0.0)
        subnormal = float(
            info.smallest_subnormal if info.bits == 16 and info.nmant == 10 else info.tiny
        )
        rounded = (
            np.where(np.abs(want) > float(info.max), want * np.inf, want)
            if largest > float(info.max)
            else want
        )
        np.testing.assert_allclose(
            f64(got), rounded, relative, subnormal + noise * min(EPS, float(info.eps)) * largest
        )


def _is_numbers(value):
    return isinstance(value, list) and all(
        isinstance(v, int | float) or _is_numbers(v) for v in value
    )


def in_float64(function, *arguments):
    """`function` on the same values in float64, as NumPy arrays."""

    def widen(value):
        return f64(value) if jnp.issubdtype(value.dtype, jnp.floating) else np.asarray(value)

    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_device(jax.devices("cpu")[0]),
    ):
        return jax.device_get(quick_jit(function)(*jax.tree.map(widen, arguments)))


def cotangents_for(outputs):
    """Different for each element, and exact in every dtype."""

    def cotangent(output):
        eighths = np.random.default_rng(output.size).integers(1, 16, output.shape)
        return jnp.asarray(eighths / 8, output.dtype)

    return jax.tree.map(cotangent, outputs)


def with_gradients(function):
    """The function's outputs, and the gradients in all its arguments."""

    def both(*arguments):
        outputs, pullback = jax.vjp(function, *arguments)
        return outputs, pullback(cotangents_for(outputs))

    return both


def assert_matches(function, reference, *arguments, ulps=48, noise=8, options_cancel=False):
    """Values and gradients agree with the reference in float64.

    With `options_cancel`, the gradients in all but the first argument are small sums of terms whose
    sizes add up to about 1, and may be off by a few ULP of that.
    """
    value, gradients = jax.jit(with_gradients(function))(*arguments)
    true_value, true_gradients = in_float64(with_gradients(reference), *arguments)
    assert_close(value, true_value, ulps)
    if options_cancel:
        for found, true in zip(gradients[1:], true_gradients[1:], strict=True):
            np.testing.assert_allclose(found, true, ulps * EPS, 6 * EPS)
        gradients, true_gradients = gradients[:1], true_gradients[:1]
    assert_close(gradients, true_gradients, ulps, noise)


def library(**keywords):
    """jaxact's functions, each with those of the keywords that it takes."""

    def bind(function):
        takes = inspect.signature(function).parameters
        return functools.partial(function, **{k: v for k, v in keywords.items() if k in takes})

    functions = inspect.getmembers(jaxact, lambda f: hasattr(f, "__qualname__"))
    return types.SimpleNamespace(**{name: bind(function) for name, function in functions})


@contextlib.contextmanager
def tuned(**changes):
    token = tuning.set(dataclasses.replace(tuning.get(), **changes))
    try:
        yield
    finally:
        tuning.reset(token)


def processors():
    """The host, and those kinds of x86 processor whose code it can run."""
    kinds = {
        "avx512": ("x86-64-v4", {"avx2", "avx512bw", "avx512dq", "avx512vl", "f16c", "fma"}),
        "avx2": ("x86-64-v3", {"avx2", "f16c", "fma"}),
        "sse": ("x86-64", {"sse2"}),
    }
    return {"host": host()} | {
        kind: Processor(host().triple, name, frozenset(features))
        for kind, (name, features) in kinds.items()
        if features <= host().features
    }


def run_python(script, **variables):
    """What the script prints, in a new process on the CPU."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
