"""The GPU kernels as machine code. Needs the `compile` extra, and no GPU."""

import importlib.util
import os

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jaxact
from jaxact_benchmarks import offline_gpu
from jaxact_benchmarks.cases import PASSES, Case
from jaxact_benchmarks.compiled import cost
from jaxact_benchmarks.functions import FUNCTIONS, WITH_KERNELS
from row_cases import CASES, shaped_step
from support import needs_gpu_kernels, run_python, tuned

CHIP = os.environ.get("JAXACT_TEST_CHIP", "h100")
pytestmark = [
    needs_gpu_kernels,
    pytest.mark.skipif(
        not importlib.util.find_spec("jax_cuda13_plugin"), reason="needs the `compile` extra"
    ),
    pytest.mark.usefixtures("lenient"),
]
h100_only = pytest.mark.skipif(CHIP != "h100", reason="the figures are an H100's")
DOCUMENTED_EXCESS = {
    ("KL divergence", "forward", 1024): 2,
    ("KL divergence", "backward", 1024): 1,
    ("log_softmax", "backward", 65536): 1,
}


def kernels_of(name, shape, dtype):
    _, kernels = offline_gpu.compile_for(*shaped_step(name, shape, dtype), CHIP)
    assert kernels
    assert not any(kernel.spilled_bytes for kernel in kernels)
    return kernels


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("width", "dtype"), [(50257, "bfloat16"), (7001, "float16"), (131072, "float32")]
)
def test_every_program_compiles_without_spills(name, width, dtype):
    kernels_of(name, (4096, width), dtype)


@h100_only
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "log_softmax+options"])
@pytest.mark.parametrize(
    ("width", "dtype"), [(28003, "float32"), (57001, "float32"), (112001, "bfloat16")]
)
def test_rows_that_fill_shared_memory(name, width, dtype):
    kernels_of(name, (4096, width), dtype)


@h100_only
@pytest.mark.parametrize("shape", [(7, 1), (7, 10), (7, 1000), (2, 262144), (43000, 50257)])
@pytest.mark.parametrize("name", ["softmax+options", "label_loss+options"])
def test_any_shape(name, shape):
    kernels_of(name, shape, "bfloat16")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_odd_widths_keep_128_bit_accesses(dtype):
    for kernel in kernels_of("softmax", (4096, 50257), dtype):
        assert {name.split(".")[2] for name in kernel.loop_accesses()} == {"128"}


@h100_only
@pytest.mark.parametrize(
    ("function", "direction", "width", "dtype", "most"),
    [
        ("logsumexp", "forward", 32768, "bfloat16", 1),
        ("logsumexp", "forward", 262144, "float32", 1),
        ("softmax", "forward", 50257, "float32", 2),
        ("softmax", "forward", 262144, "bfloat16", 3),
        ("softmax", "backward", 50257, "bfloat16", 2 + 3),
        ("log_softmax", "forward", 32768, "float32", 2),
        ("integer cross-entropy", "backward", 1024, "float32", 3),
        ("integer cross-entropy", "backward", 50257, "bfloat16", 3),
    ],
)
def test_bytes_moved(function, direction, width, dtype, most):
    moved, temporary, _ = cost(
        Case(function, (4096, width), dtype, direction), FUNCTIONS[function].ours
    )
    assert moved == pytest.approx(most, abs=0.06)
    assert temporary < 0.02


@h100_only
@pytest.mark.parametrize("width", [1024, 65536])
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("function", WITH_KERNELS)
def test_auto_moves_no_more_than_the_peer(function, direction, width):
    case = Case(function, (4096, width), "float32", direction)
    ours, peer = (cost(case, f)[0] for f in (FUNCTIONS[function].ours, FUNCTIONS[function].peer))
    assert ours <= peer + DOCUMENTED_EXCESS.get((function, direction, width), 0) + 0.1


@h100_only
def test_few_long_rows_are_spread_over_the_chip():
    compiled, _ = offline_gpu.compile_for(
        lambda x: jaxact.logsumexp(x, -1), [jax.ShapeDtypeStruct((8, 262144), "bfloat16")]
    )
    (call,) = offline_gpu.mosaic_calls(compiled)
    blocks = call.results[0].elements  # each writes one state
    assert blocks >= offline_gpu.CHIPS["h100"].cores - 4


@h100_only
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_cluster_kernel_reads_once_but_is_never_selected(dtype):
    case = Case("softmax", (4096, 262144), dtype, "forward")
    with tuned(cluster=8):
        moved, _, (kernel,) = cost(case, jaxact.softmax)
    assert (round(moved), kernel.spilled_bytes) == (2, 0)
    assert round(cost(case, jaxact.softmax, implementation="pallas")[0]) == 3


@h100_only
@pytest.mark.parametrize(
    ("function", "shape", "dtype", "route"),
    [
        (jaxact.softmax, (8, 32768), "bfloat16", "pallas_gpu"),
        (jaxact.softmax, (8, 16384), "bfloat16", "xla"),
        (jaxact.softmax, (8, 32768), "float8_e5m2", "xla"),
        (jaxact.log_softmax, (8, 32768), "float16", "pallas_gpu"),
        (jaxact.logsumexp, (8, 32768), "float32", "pallas_gpu"),
        (lambda x: jaxact.softmax(x, 0), (32768, 8), "float32", "xla"),
        (lambda x: jaxact.softmax_cross_entropy(x, x), (8, 1024), "float32", "pallas_gpu"),
    ],
)
def test_selection(function, shape, dtype, route):
    (record,) = jaxact.explain(function, offline_gpu.placed(jax.ShapeDtypeStruct(shape, dtype)))
    assert record.route == route


@h100_only
@pytest.mark.parametrize("spec", [PartitionSpec("x"), PartitionSpec(None, "x")])
@pytest.mark.parametrize(
    ("kind", "route"), [(AxisType.Explicit, "pallas_gpu"), (AxisType.Auto, "xla")]
)
def test_selection_on_a_mesh(spec, kind, route):
    mesh = Mesh(offline_gpu.devices(count=4), ("x",), axis_types=(kind,))
    x = jax.ShapeDtypeStruct((64, 131072), "bfloat16", sharding=NamedSharding(mesh, spec))

    def loss(x):
        return jaxact.softmax_cross_entropy_with_integer_labels(x, jnp.zeros(64, int)).sum()

    assert jaxact.explain(loss, x)[0].route == route
    text = jax.jit(jax.value_and_grad(loss)).lower(x).compile().as_text()
    assert ("mosaic_gpu" in text, "all-gather" in text) == (route != "xla", False)


@h100_only
def test_an_old_chip_takes_xla():
    script = """if True:
        import jax, jaxact
        from jaxact_benchmarks.offline_gpu import placed
        x = placed(jax.ShapeDtypeStruct((8, 65536), "float32"), "a100")
        print(jaxact.explain(jaxact.softmax, x))
    """
    assert "xla; the GPU kernels need compute capability" in run_python(script)
