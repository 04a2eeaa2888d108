"""The GPU kernels as machine code. Needs the `compile` extra, and no GPU."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from offline_chip import CHIP, h100_only, needs_compiler

import jaxact
from jaxact_benchmarks import offline_gpu
from jaxact_benchmarks.cases import Case
from jaxact_benchmarks.compiled import cost
from jaxact_benchmarks.functions import FUNCTIONS
from row_cases import CASES, shaped_step
from support import needs_gpu_kernels, tuned

pytestmark = [
    needs_gpu_kernels,
    needs_compiler,
    pytest.mark.skipif(CHIP == "t4", reason="it has no kernels"),
    pytest.mark.usefixtures("lenient"),
]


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
    case = Case(function, (4096, width), dtype, direction)
    moved, temporary, _ = cost(case, FUNCTIONS[function].ours, implementation="pallas")
    assert moved == pytest.approx(most, abs=0.06)
    assert temporary < 0.02


@h100_only
def test_few_long_rows_are_spread_over_the_chip():
    compiled, _ = offline_gpu.compile_for(
        lambda x: jaxact.logsumexp(x, -1, implementation="pallas"),
        [jax.ShapeDtypeStruct((8, 262144), "bfloat16")],
    )
    (call,) = offline_gpu.mosaic_calls(compiled)
    blocks = call.results[0].elements  # each writes one state
    assert blocks >= offline_gpu.CHIPS["h100"].cores - 4


@h100_only
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_cluster_kernel_reads_once_but_is_never_selected(dtype):
    case = Case("softmax", (4096, 262144), dtype, "forward")
    with tuned(cluster=8):
        moved, _, (kernel,) = cost(case, jaxact.softmax, implementation="pallas")
    assert (round(moved), kernel.spilled_bytes) == (2, 0)
    assert round(cost(case, jaxact.softmax, implementation="pallas")[0]) == 3


def test_the_head_takes_the_kernel_and_a_traced_call_does_not():
    def both(hidden, weights):
        loss = jaxact.linear_softmax_cross_entropy(hidden, weights, jnp.zeros(8, int))
        return loss, jaxact.softmax(hidden @ weights)

    types = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(8, 16), (16, 32768)]]
    records = jaxact.explain(both, *offline_gpu.placed(types, CHIP))
    assert [record.route for record in records] == ["pallas_gpu", "xla"]


@h100_only
@pytest.mark.parametrize("spec", [PartitionSpec("x"), PartitionSpec(None, "x")])
def test_the_kernel_on_an_explicit_mesh(spec):
    mesh = Mesh(offline_gpu.devices(count=4), ("x",), axis_types=(AxisType.Explicit,))
    x = jax.ShapeDtypeStruct((64, 131072), "bfloat16", sharding=NamedSharding(mesh, spec))

    def loss(x):
        return jaxact.logsumexp(x, -1, implementation="pallas").sum()

    text = jax.jit(jax.value_and_grad(loss)).lower(x).compile().as_text()
    assert ("mosaic_gpu" in text, "all-gather" in text) == (True, False)
