"""The bytes that the default route moves on a GPU, which rest on XLA's choices of fusion."""

import jax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from offline_chip import CHIP, h100_only, needs_compiler

import jaxact
from jaxact_benchmarks import offline_gpu
from jaxact_benchmarks.cases import PASSES, Case
from jaxact_benchmarks.collectives import collectives
from jaxact_benchmarks.compiled import cost, program_traffic
from jaxact_benchmarks.functions import FUNCTIONS
from jaxact_benchmarks.head_collectives import mib_sent
from jaxact_benchmarks.programs import ON_ACCELERATOR
from jaxact_benchmarks.traffic import bytes_moved
from row_cases import CASES, shaped_step

pytestmark = [
    needs_compiler,
    pytest.mark.skipif(CHIP not in ("h100", "a100", "l4", "t4"), reason="has no figures"),
    pytest.mark.usefixtures("lenient"),
]

# The most from Ampere on, and on a T4, whose bfloat16 products go through float32.
PINNED = {
    "head step, 131072 classes": (6.8, 15.2),
    "head step, 50257 classes, bias": (6.7, 14.6),
    "head step, 262144 classes, soft cap": (10.6, 18.2),
    "head step, 131072 classes, sharded": (7.1, 15.6),
    "policy, 131072 classes": (1.1, 1.1),
    "policy with gradient, 151936 classes": (3.1, 3.1),
    "distillation step, 131072 classes": (5.1, 5.1),
    "sampling, 2048 x 131072": (3.1, 3.1),
    "min-p sampling, 256 x 131072": (5.1, 5.1),
    "min-p sampling, 8 x 50257": (5.1, 5.1),
    "attention, 32768 keys": (5.4, 10.8),
    "attention with gradients, 32768 keys": (14.9, 29.8),
    "attention, 4096 keys": (4.1, 10.4),
    "attention with gradients, 4096 keys": (11.3, 28.8),
    "router step, 256 experts": (14.3, 25.4),
    "segmentation step, 150 classes on axis 1": (13.2, 15.3),
    "Flax classifier step, 16384 x 1000": (15.4, 15.7),
}
# Its backward pass reads the float32 gates, where the peer's recomputes them from bfloat16 logits.
EXCESS = {"router step, 256 experts": 1.0}


@pytest.mark.parametrize("name", ON_ACCELERATOR)
def test_whole_programs(name):
    moved = program_traffic(ON_ACCELERATOR[name], CHIP)
    assert moved["jaxact"] <= PINNED[name][CHIP == "t4"]
    assert moved["jaxact"] <= moved["peer"] + EXCESS.get(name, 0.05)


@pytest.mark.parametrize("width", [50257, 131072])
@pytest.mark.parametrize(
    ("function", "direction", "expected"),
    [
        ("logsumexp", "forward", 1),
        ("softmax", "forward", 3),
        ("hardmax", "forward", 2),
        ("integer cross-entropy", "backward", 3),
    ],
)
def test_single_calls(function, direction, expected, width):
    case = Case(function, (4096, width), "bfloat16", direction)
    moved, temporary, _ = cost(case, FUNCTIONS[function].ours, CHIP)
    assert moved == pytest.approx(expected, abs=0.06)
    assert temporary < 0.03


@h100_only
@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((262144, 256), -1, "float32"),
        ((16384, 4096), -1, "bfloat16"),
        ((4096, 65536), -1, "bfloat16"),
        ((8, 150, 65536), -2, "float32"),
    ],
)
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize(
    "function", ["softmax", "log_softmax", "dense cross-entropy", "entropy", "KL divergence"]
)
def test_no_call_moves_more_than_its_peer(function, direction, shape, axis, dtype):
    case = Case(function, shape, dtype, direction, axis)
    ours, peer = (cost(case, f)[0] for f in (FUNCTIONS[function].ours, FUNCTIONS[function].peer))
    assert ours <= peer + 0.1


@h100_only
@pytest.mark.parametrize(
    "name", [name for name in CASES if name not in ("kl", "js") and "softmax" not in name]
)
def test_every_option_keeps_the_statistics_to_one_read(name):
    step, types = shaped_step(name, (4096, 65536), "float32", "auto")
    operands = sum(
        each.dtype.itemsize for each in jax.tree.leaves(types) if each.shape == (4096, 65536)
    )
    if name == "dense_loss+options":  # smoothing first counts the classes, from logits and mask
        operands += 5
    compiled = offline_gpu.compile_for(lambda *arguments: step(*arguments)[0], types)
    assert bytes_moved(*compiled) / (4096 * 65536) <= operands + 0.3


@h100_only
def test_transposed_logits_do_not_spill_the_state():
    x = jax.ShapeDtypeStruct((4096, 8192), "float32")
    compiled = offline_gpu.compile_for(lambda x: jaxact.entropy(x.T), [x])
    assert bytes_moved(*compiled) / (4 * x.size) < 3.1


@h100_only
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("width", [4096, 131072])
def test_sharded_classes_stay_where_they_are(kind, width):
    mesh = Mesh(offline_gpu.devices(count=4), ("x",), axis_types=(kind,))
    sharding = NamedSharding(mesh, PartitionSpec(None, "x"))

    def loss(x):
        return jaxact.entropy(x, temperature=2.0).sum() + (jaxact.log_softmax(x) ** 2).sum()

    x = jax.ShapeDtypeStruct((64, width), "bfloat16", sharding=sharding)
    crossing = collectives(jax.jit(jax.grad(loss)).lower(x).compile())
    assert 0 < max(each.elements for each in crossing) <= 64 * 16


@h100_only
@pytest.mark.parametrize("layout", ["FSDP", "FSDP and tensor"])
def test_the_head_sends_no_more_than_whole_logits_would(layout):
    peer = mib_sent(layout, "float32", None)
    for kind in (AxisType.Auto, AxisType.Explicit):
        assert mib_sent(layout, "float32", kind) == pytest.approx(peer, rel=0.05)
