import functools
import inspect
import os
import types

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share one GPU

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")

import jaxact  # noqa: E402
from support import ROUTES  # noqa: E402

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=20,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(params=ROUTES)
def route(request):
    return request.param


@pytest.fixture
def api(route):
    """jaxact's functions, each insisting on one route."""

    def routed(function):
        if (
            not inspect.isfunction(function)
            or "implementation" not in inspect.signature(function).parameters
        ):
            return function
        return functools.partial(function, implementation=route)

    return types.SimpleNamespace(**{name: routed(getattr(jaxact, name)) for name in jaxact.__all__})


@pytest.fixture(autouse=True, scope="module")
def free_compiled_programs():
    yield
    jax.clear_caches()


@pytest.fixture
def lenient():
    """JAX's default promotion rules, which the peers and Flax need."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
