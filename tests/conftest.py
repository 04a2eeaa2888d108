import collections
import gc
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share one GPU

import hypothesis
import jax
import pytest

# The suite's time goes on tracing and lowering, which both of these slow down.
gc.set_threshold(100_000)
jax.config.update("jax_traceback_in_locations_limit", 0)

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")

from jaxact_kernels.tuning import Tuning, tuning  # noqa: E402
from support import ROUTES, RUNS_ALL, library  # noqa: E402

# CI runs the XLA route's tests once more in the spellings for a GPU's compute capability.
tuning.set(Tuning(xla_as_on_gpu=os.environ.get("JAXACT_TEST_XLA_AS_ON_GPU")))

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=20,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """`make test` samples the costly cross products, and `make test-all` runs them whole."""
    seen, kept, left_out = collections.Counter(), [], []
    for item in items:
        stride = item.get_closest_marker("one_in", pytest.mark.one_in(1).mark).args[0]
        is_sampled = seen[item.function] % stride == 0 and not item.get_closest_marker("slow")
        (kept if RUNS_ALL or is_sampled else left_out).append(item)
        seen[item.function] += 1
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


@pytest.fixture(params=ROUTES)
def route(request):
    return request.param


@pytest.fixture
def api(route):
    """jaxact's functions, each insisting on one route."""
    return library(implementation=route)


@pytest.fixture(autouse=True, scope="module")
def free_compiled_programs():
    yield
    jax.clear_caches()


@pytest.fixture
def lenient():
    """JAX's default promotion rules, which the peers and Flax need."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
