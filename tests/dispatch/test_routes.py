"""Choosing a route, `explain`, and export."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import (
    AbstractDevice,
    AbstractMesh,
    AxisType,
    NamedSharding,
    PartitionSpec,
    use_abstract_mesh,
)

import jaxact
from row_cases import inputs, shaped_step
from support import (
    ON_ACCELERATOR,
    assert_close,
    needs_gpu_kernels,
    normal,
    on_cpu_only,
    run_python,
)

X = np.ones((4, 10), "float32")


def routes(function, *arguments):
    return [record.route for record in jaxact.explain(function, *arguments)]


def test_explain_lists_each_operation_in_order():
    def model(x):
        return jaxact.logsumexp(
            jax.vmap(jaxact.softmax)(jaxact.softmax(x)), implementation="interpret_tpu"
        )

    records = jaxact.explain(jax.grad(model), X.astype(jnp.bfloat16))
    assert [record.name for record in records] == [
        "softmax",
        "softmax",
        "logsumexp",
        "logsumexp backward",
        "softmax backward",
        "softmax backward",
    ]
    assert str(records[2]) == "logsumexp bfloat16[4, 10]: interpret_tpu; requested"
    assert records == jaxact.explain(jax.grad(model), X.astype(jnp.bfloat16))


def test_the_setting_reaches_a_function_that_is_already_compiled():
    function = jax.jit(jaxact.softmax)
    function(X)
    with jaxact.use_implementation("interpret_tpu"):
        assert routes(function, X) == ["interpret_tpu"]
        assert routes(lambda x: jaxact.softmax(x, implementation="xla"), X) == ["xla"]
        assert routes(function, X.astype(jnp.float8_e5m2)) == ["xla"]
    assert routes(function, X) == ["xla"]


@on_cpu_only
def test_only_an_eager_call_takes_the_cpu_kernel_at_any_size():
    assert routes(jaxact.softmax, X) == ["xla"]
    assert routes(lambda: jaxact.softmax(X)) == ["llvm"]


@pytest.mark.slow
def test_the_environment_variable():
    script = "import jaxact; print(jaxact.explain(jaxact.logsumexp, 1.0))"
    assert "interpret_tpu" in run_python(script, JAXACT_IMPLEMENTATION="interpret_tpu")
    with pytest.raises(AssertionError, match="JAXACT_IMPLEMENTATION must be one of"):
        run_python(script, JAXACT_IMPLEMENTATION="fast")


def test_a_cpu_program_does_not_import_pallas():
    script = """if True:
        import sys, jax, jaxact
        jax.grad(lambda x: jaxact.softmax(x)[0])(jax.numpy.ones(40000))
        print(sorted(set(sys.modules) & {"jax.experimental.pallas", "optax", "flax"}))
    """
    assert run_python(script).strip() == "[]"


@pytest.mark.skipif(ON_ACCELERATOR, reason="needs a machine with no kernels")
def test_insisting_on_a_kernel_that_cannot_run():
    with pytest.raises(ValueError, match=r"no Pallas kernel for cpu.*interpret_gpu"):
        jaxact.softmax(X, implementation="pallas")
    with pytest.raises(ValueError, match="not float8_e5m2"):
        jaxact.softmax(X.astype(jnp.float8_e5m2), implementation="interpret_tpu")
    with jaxact.use_implementation("pallas"):
        assert_close(jaxact.softmax(X), np.full(X.shape, 0.1))


@pytest.mark.skipif(jax.__version_info__ >= (0, 11, 2), reason="needs an old JAX")
def test_an_old_jax_says_so():
    with pytest.raises(ValueError, match=r"need JAX 0\.11\.2"):
        jaxact.softmax(X, implementation="interpret_gpu")


def test_an_auto_mesh_takes_xla_and_says_how_to_reach_the_kernels():
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    x = jax.device_put(X, NamedSharding(mesh, PartitionSpec("x")))
    with jaxact.use_implementation("interpret_tpu"):
        (record,) = jaxact.explain(jaxact.softmax, x)
        assert record.route == "xla"
        assert "shard_map" in record.reason
        wrapped = jax.shard_map(
            jaxact.softmax, mesh=mesh, in_specs=x.sharding.spec, out_specs=x.sharding.spec
        )
        assert routes(wrapped, x) == ["interpret_tpu"]


@pytest.mark.parametrize(
    "name", ["softmax+options", "logsumexp+options", "label_loss+options", "kl"]
)
@pytest.mark.one_in(4)
def test_export_with_a_symbolic_batch(name):
    step, specs = shaped_step(name, (*jax.export.symbolic_shape("batch"), 40), "float32", "auto")
    exported = jax.export.export(jax.jit(step), platforms=["cpu", "cuda", "tpu"])(*specs)
    assert_close(
        exported.call(*inputs(name, (6, 40))),
        jax.jit(step)(*inputs(name, (6, 40))),
        ulps=64,
        noise=16,
    )


@pytest.mark.parametrize("chunk_size", [None, 4])
def test_export_of_the_linear_head_with_a_symbolic_batch(chunk_size):
    def loss(hidden, weights):
        labels = jnp.zeros(hidden.shape[0], int)
        return jaxact.linear_softmax_cross_entropy(
            hidden, weights, labels, reduction="mean", chunk_size=chunk_size
        )

    step, arguments = (
        jax.jit(jax.value_and_grad(loss, (0, 1))),
        (normal(0, (9, 3)), normal(1, (3, 7))),
    )
    hidden = jax.ShapeDtypeStruct(jax.export.symbolic_shape("tokens, 3"), "float32")
    assert_close(
        jax.export.export(step)(hidden, arguments[1]).call(*arguments),
        step(*arguments),
        ulps=64,
        noise=16,
    )


@pytest.mark.parametrize(
    ("platform", "target"),
    [pytest.param("cuda", "mosaic_gpu_v2", marks=needs_gpu_kernels), ("tpu", "tpu_custom_call")],
)
@pytest.mark.parametrize("spec", [PartitionSpec("x", None), PartitionSpec(None, "x")])
@pytest.mark.parametrize("implementation", ["auto", "pallas"])
def test_lowering_for_many_accelerators(platform, target, spec, implementation):
    device = AbstractDevice("TPU v5 lite", 1, "tpu") if platform == "tpu" else None
    mesh = AbstractMesh((4,), ("x",), (AxisType.Explicit,), abstract_device=device)
    x = jax.ShapeDtypeStruct((64, 131072), "bfloat16", sharding=NamedSharding(mesh, spec))

    def loss(x):
        return jaxact.softmax_cross_entropy_with_integer_labels(
            x, 0, implementation=implementation
        ).sum()

    with use_abstract_mesh(mesh):
        text = (
            jax.jit(jax.value_and_grad(loss))
            .trace(x)
            .lower(lowering_platforms=(platform,))
            .as_text()
        )
    assert (target in text) == (implementation == "pallas")
    assert "all_gather" not in text


@pytest.mark.slow
def test_a_second_process_hits_the_compilation_cache(tmp_path):
    script = """if True:
        import jax, jaxact, numpy as np
        jax.monitoring.register_event_listener(lambda event, **_: print(event))
        cross_entropy = jaxact.softmax_cross_entropy_with_integer_labels
        loss = lambda x: cross_entropy(jaxact.softmax(x), 0, z_loss=0.1, soft_cap=3.0).sum()
        jax.jit(jax.grad(loss))(np.ones((4, 100), "float32"))
    """
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = run_python(script, **settings), run_python(script, **settings)
    assert "cache_misses" in first
    assert "cache_hits" in second
    assert "cache_misses" not in second
