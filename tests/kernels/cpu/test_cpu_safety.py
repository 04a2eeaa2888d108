"""The CPU kernel is native code: it stays in its buffers, never deadlocks, and reports errors."""

import concurrent.futures
import ctypes
import dataclasses
import re
import sys

import fake_xla
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxact
import reference
from jaxact_kernels.cpu import compiler, ffi
from jaxact_kernels.cpu.handler import Schedule
from jaxact_kernels.maths.softmax import LogSoftmax, Softmax
from jaxact_kernels.maths.statistics import Statistics
from jaxact_kernels.tuning import Tuning
from support import assert_close, in_float64, normal, on_cpu_only, processors, run_python

pytestmark = on_cpu_only
SMALL = Tuning(whole_elements=2**12, part_elements=2**10, thread_elements=1)
# Shape, class axes and the mask's shape, for each way to walk.
LAYOUTS = [
    ((1, 1), (-1,), (1, 1)),
    ((5, 3), (-1,), (5, 3)),
    ((37, 7), (-1,), (1, 7)),
    ((601, 6), (-1,), (601, 6)),
    ((3, 19, 37), (-1,), (1, 19, 37)),
    ((5, 777), (-1,), (5, 1)),
    ((2, 9001), (-1,), (2, 9001)),
    ((3, 5, 21), (-2,), (3, 1, 21)),
    ((70, 531), (-2,), (70, 531)),
    ((5, 3, 11), (-3, -1), (5, 3, 11)),
]


@pytest.mark.parametrize("processor", sorted({"host", "sse"} & set(processors())))
@pytest.mark.parametrize(("shape", "axes", "mask_shape"), LAYOUTS)
def test_no_access_outside_a_buffer(shape, axes, mask_shape, processor):
    inputs = {
        "x": np.asarray(normal(0, shape, "bfloat16")),
        "where": np.ones(mask_shape, bool),
        "scale": np.ones([1 if i in axes else shape[i] for i in range(-len(shape), 0)], "float32"),
    }
    choices = dataclasses.replace(SMALL, processor=processors()[processor])
    launch, outputs = fake_xla.prepared(LogSoftmax(), inputs, axes, choices)
    for at_end in (False, True):
        sources, targets = (
            {name: fake_xla.guarded(array, at_end) for name, array in arrays.items()}
            for arrays in (inputs, outputs)
        )
        pool = fake_xla.Pool(threads=3)
        assert fake_xla.call(launch, sources, targets, pool) is None
        pool.drain()
        assert all(np.isfinite(array.astype("float32")).all() for array in targets.values())
        expected = inputs["x"].astype("float32").max(axes, keepdims=True)
        np.testing.assert_array_equal(targets["max"].reshape(-1, *expected.shape).max(0), expected)

        # The tasks once more, without the handler, so that their scratch memory is guarded too.
        again = {name: fake_xla.guarded(array, at_end) for name, array in outputs.items()}
        fake_xla.run_tasks(launch, sources, again, at_end)
        jax.tree.map(np.testing.assert_array_equal, again, targets)


@pytest.mark.parametrize("processor", sorted({"host", "sse"} & set(processors())))
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 37, 3), (1, 21, 12), (1, 1001, 2)])
def test_no_access_outside_a_buffer_whatever_the_segment_ids(shape, processor):
    ids = np.resize(np.int32([2, 0, -1, 1, 2**31 - 1]), (*shape[:2], 1))
    inputs = {"x": np.asarray(normal(0, shape, "bfloat16")), "segment": ids}
    choices = dataclasses.replace(SMALL, processor=processors()[processor])
    launch, outputs = fake_xla.prepared(LogSoftmax(), inputs, (-2,), choices, segment_count=3)
    for at_end in (False, True):
        sources, targets = (
            {name: fake_xla.guarded(array, at_end) for name, array in arrays.items()}
            for arrays in (inputs, outputs)
        )
        fake_xla.run_tasks(launch, sources, targets, at_end)
        assert all(np.isfinite(array.astype("float32")).all() for array in targets.values())
        found = targets["max"].reshape(-1, shape[0], 3, shape[2]).max((0, 2))
        np.testing.assert_array_equal(found, inputs["x"].astype("float32").max(1))


@pytest.fixture
def softmax_job():
    inputs = {"x": np.asarray(normal(0, (300, 100)))}
    launch, outputs = fake_xla.prepared(Softmax(), inputs, (-1,), SMALL)
    return launch, inputs, outputs


def test_the_call_returns_only_when_every_helper_has_finished():
    inputs = {"x": np.zeros((2, 2**22), "float32")}
    choices = Tuning(whole_elements=2**22, part_elements=2**22)
    for _ in range(10):
        launch, outputs = fake_xla.prepared(Softmax(), inputs, (-1,), choices)
        pool = fake_xla.Pool(threads=2)
        fake_xla.call(launch, inputs, outputs, pool)
        last = outputs["y"][:, -1].tolist()
        pool.drain()
        assert last == [2**-22] * 2


def test_a_busy_pool_does_not_hold_up_the_call(softmax_job):
    (_, inputs, outputs), pool = softmax_job, fake_xla.Pool(threads=4, busy=True)
    assert fake_xla.call(*softmax_job, pool) is None
    assert_close(outputs["y"], in_float64(reference.softmax, inputs["x"]), ulps=32)
    outputs["y"][...] = 7
    pool.drain()
    assert len(pool.threads) == 3
    assert (outputs["y"] == 7).all()


@pytest.mark.parametrize("failing", ["ThreadPool_NumThreads", "ThreadPool_Schedule"])
def test_an_error_of_xlas_is_passed_on(softmax_job, failing):
    assert fake_xla.call(*softmax_job, fake_xla.Pool(4, failing=failing)) == fake_xla.Pool.ERROR


def test_running_out_of_memory_is_an_error(softmax_job):
    launch, pool = softmax_job[0], fake_xla.Pool()
    plan = launch.plan(compiler.load(launch.description))
    Schedule.from_buffer(plan).scratch_bytes = 2**60
    assert fake_xla.call(*softmax_job, pool, plan) == fake_xla.Pool.ERROR
    assert pool.errors == [(8, "jaxact's CPU kernel could not allocate its scratch memory")]


def test_xla_raises_the_kernels_error(softmax_job):
    launch, inputs, _ = softmax_job
    loaded = compiler.load(launch.description)
    plan = launch.plan(loaded)
    Schedule.from_buffer(plan).scratch_bytes = 2**56
    with pytest.raises(Exception, match=r"RESOURCE_EXHAUSTED.*scratch memory"):
        jax.ffi.ffi_call(loaded.name, launch.outputs["y"])(
            inputs["x"], plan=plan
        ).block_until_ready()


def test_the_structs_begin_as_those_in_jaxlibs_header():
    header = re.sub(r"//.*", "", ffi.header())
    # Later versions renamed these, and moved nothing.
    header = header.replace("InternalExtension", "Extension_Base").replace(
        "GetDetails", "GetMessage"
    )
    header = header.replace("InvokeContext", "ExecutionContext")
    header = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\)", r"void* \1", header)
    declared = [v for v in vars(ffi).values() if isinstance(v, type(ctypes.Structure))]
    for struct in [*declared, *ffi.ARGUMENTS.values()]:
        body = re.search(rf"struct XLA_FFI_{struct.__name__} {{(.*?)}}", header, re.DOTALL)[1]
        fields = re.findall(r"([\w* ]+) (\w+);", body)
        for (name, kind), (c_type, c_name) in zip(struct._fields_, fields, strict=False):
            assert name == c_name
            assert (kind is ctypes.c_void_p) == c_type.endswith("*")
        assert len(fields) >= len(struct._fields_)


def test_an_unknown_ffi_version_takes_xla(monkeypatch):
    monkeypatch.setattr(ffi, "installed_version", lambda: (1, 0))
    (record,) = jaxact.explain(jaxact.softmax, jnp.zeros((77, 100)))
    assert (record.route, "FFI" in record.reason) == ("xla", True)


def test_many_devices_and_threads_at_once():
    x = normal(0, (8, 300, 1000))

    def total(x):
        return jax.lax.scan(lambda x, _: (jaxact.log_softmax(x), None), x, length=3)[0].sum()

    expected, alone, mapped = total(x[3]), jax.jit(total), jax.pmap(total)
    calls = [lambda: alone(x[3]), lambda: np.asarray(mapped(x))[3]] * 12
    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        found = list(pool.map(lambda call: float(call()), calls))
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
def test_many_threads_on_one_core():
    script = """if True:
        import os
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import jax, jaxact, numpy as np
        step = jax.pmap(jax.grad(lambda x: jaxact.logsumexp(x, -1).sum()))
        print({round(float(step(np.ones((4, 512, 1024), "float32")).sum())) for _ in range(10)})
    """
    assert run_python(script, JAX_NUM_CPU_DEVICES="4", NPROC="8").strip() == "{2048}"


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory that is mapped on first use")
def test_offsets_past_two_to_the_32():
    x = np.zeros((2**16 + 1, 2**16), "bfloat16")  # untouched pages take no memory
    x[-1, -1] = 5
    launch, outputs = fake_xla.prepared(Statistics(), {"x": x}, (-1,), Tuning())
    last = launch.tasks - 1
    fake_xla.run_tasks(launch, {"x": x}, outputs, True, range(last, last + 1))
    assert outputs["max"][-1] == 5
    assert_close(outputs["rest"][-1], [(2**16 - 1) * np.exp(-5)])
