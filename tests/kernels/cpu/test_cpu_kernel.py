"""Each way that the CPU kernel walks its rows, on each kind of processor."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxact
import reference
from jaxact_kernels.cpu import compiler, kernel, segments
from jaxact_kernels.cpu.processor import Processor
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.maths.softmax import Softmax
from jaxact_kernels.tuning import Tuning
from row_cases import CASES, bound, inputs
from support import (
    assert_close,
    assert_matches,
    f64,
    in_float64,
    library,
    normal,
    on_cpu_only,
    processors,
    run_python,
    tuned,
    uniform,
)

pytestmark = on_cpu_only
LLVM = library(implementation="llvm")
SMALL = {"whole_elements": 2**12, "part_elements": 2**10, "thread_elements": 1}
REGIMES = {"transposed": (531, 6), "short": (37, 45), "long": (3, 2307), "in parts": (2, 9001)}


@pytest.fixture(params=["host", "avx512", "avx2", "sse"])
def processor(request):
    if request.param not in processors():
        pytest.skip(f"this machine cannot run {request.param}")
    jax.clear_caches()  # a cached lowering would hold another processor's kernel
    return processors()[request.param]


def plan_of(x, **choices):
    return kernel.prepare(Softmax(), {"x": x}, (-1,), Tuning(**choices), reduce=True)


@pytest.mark.parametrize("regime", REGIMES)
def test_each_regime_is_what_its_name_says(regime):
    x = jnp.zeros(REGIMES[regime])
    launch = plan_of(x, processor=Processor("x86_64", "", frozenset({"avx2"})), **SMALL)
    walk = launch.description.walk
    assert (bool(walk.transposed_width), walk.is_long, not launch.whole_rows) == (
        regime == "transposed",
        regime in ("long", "in parts"),
        regime == "in parts",
    )


@pytest.mark.parametrize("regime", ["transposed", "in parts"])
@pytest.mark.parametrize("name", [name for name in CASES if name + "+options" not in CASES])
@pytest.mark.one_in(3)
def test_every_program(name, regime):
    data, arguments = inputs(name, (35, 6) if regime == "transposed" else REGIMES[regime])
    with tuned(**SMALL):
        assert_matches(
            bound(name, LLVM, data),
            bound(name, reference, data),
            *arguments,
            ulps=96,
            noise=32,
            options_cancel=name == "softmax+options",
        )


def test_each_processor_in_each_regime(processor):
    dtypes = ["bfloat16", "float32", "float16", "float32"]
    for shape, dtype in zip(REGIMES.values(), dtypes, strict=True):
        x, where = normal(0, shape, dtype), (uniform(1, shape) > 0.3).at[:, 0].set(True)
        with tuned(processor=processor, **SMALL):
            found = LLVM.softmax(x, where=where)
        assert_close(found, _softmax(x, -1, where), ulps=32)


def _softmax(x, axis, where=True):
    x = np.where(where, f64(x), -np.inf)
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


@pytest.mark.parametrize("width", range(2, 21))
def test_every_short_width(width):
    x = normal(0, (67, width))
    assert_close(LLVM.softmax(x), _softmax(x, -1), ulps=32)


@pytest.mark.parametrize("seed", range(16))
def test_random_shapes_axes_and_broadcasts(seed):
    draw = random.Random(seed)
    shape = [round(2 ** draw.uniform(0, 4)) for _ in range(draw.randint(1, 4))]
    shape[draw.randrange(len(shape))] = round(2 ** draw.uniform(4, 10))
    axes = tuple(draw.sample(range(len(shape)), draw.randint(1, min(2, len(shape)))))
    where = uniform(1, [draw.choice([1, n]) for n in shape]) > 0.2
    rows = [1 if axis in axes else draw.choice([1, n]) for axis, n in enumerate(shape)]
    x, temperature = normal(0, shape, scale=1), 2.0 ** jnp.floor(uniform(2, rows, high=3))
    with tuned(**SMALL), np.errstate(invalid="ignore"):
        found = LLVM.softmax(x, axes, where, temperature=temperature)
        expected = np.nan_to_num(_softmax(f64(x) / f64(temperature), axes, where))
    assert_close(found, expected, ulps=16)


@pytest.mark.parametrize("shape", [(3, 7, 40), (2, 70, 531), (5000, 3)])
def test_classes_that_are_not_last_are_not_copied(shape):
    x, labels = normal(0, shape), jnp.ones(shape[:-2] + shape[-1:], int)
    ours = functools.partial(LLVM.softmax_cross_entropy_with_integer_labels, labels=labels, axis=-2)
    with tuned(**SMALL):
        assert_matches(
            ours,
            lambda x: reference.softmax_cross_entropy_with_integer_labels(x.mT, labels),
            x,
        )
        assert "transpose" not in jax.jit(lambda x: LLVM.softmax(x, -2)).lower(x).as_text()


@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("shape", REGIMES.values())
def test_hardmax(shape, axis):
    x = np.array(jnp.round(normal(0, shape, scale=1)))  # with ties
    x[0, -1], x[0, 0], x[-1, 0] = np.nan, 9, np.inf
    expected = np.array(jax.nn.one_hot(x.argmax(axis), shape[axis], axis=axis))
    expected[np.broadcast_to(np.isnan(x).any(axis, keepdims=True), shape)] = np.nan
    with tuned(**SMALL), jaxact.use_implementation("llvm"):
        np.testing.assert_array_equal(jaxact.hardmax(x, axis), expected)
        level = np.moveaxis(jaxact.hardmax(np.ones_like(x), axis), axis, 0)
    assert level[0].all()
    assert not level[1:].any()


def test_special_values_in_any_part():
    x = np.full((6, 9001), -30, "float32")
    x[0], x[1, :-1] = -np.inf, -np.inf
    x[2, 700], x[3, 8999], x[4, 5], x[5, [3, 9000]] = np.nan, np.inf, 0, 0
    expected = [-np.inf, -30, np.nan, np.inf, 9000 * np.exp(-30), np.log(2)]
    with tuned(**SMALL):
        assert_close(LLVM.logsumexp(x, -1), expected)
        assert_close(LLVM.logsumexp(x.T, 0), expected)


@pytest.mark.parametrize("axis", [-1, -2])
def test_the_error_of_a_long_sum_does_not_grow(axis):
    x = np.moveaxis(np.full((8, 2**19), -0.3, "float32"), -1, axis)
    x = np.insert(x, 0, 0, axis)
    with tuned(whole_elements=2**23, part_elements=2**23):
        rest = jaxact.OnlineSoftmax.from_logits(x, axis).rest
    assert_close(rest, np.full(8, 2**19 * np.exp(f64(np.float32(-0.3)))), ulps=6)


def test_a_row_of_a_hundred_million():
    def row(_):
        return jnp.where(jnp.arange(10**8) % 3 == 0, 0.0, -0.125).astype("bfloat16")

    x, thirds = jax.jit(row)(0), -(-(10**8) // 3)
    state = jaxact.OnlineSoftmax.from_logits(x)
    assert_close(state.rest, thirds - 1 + (10**8 - thirds) * np.exp(-0.125), ulps=4)


@pytest.mark.parametrize("name", ["softmax+options", "logsumexp+options", "label_loss+options"])
@pytest.mark.parametrize("shape", [(40, 5), (3, 300)])
def test_float64(name, shape):
    data, arguments = inputs(name, shape)
    found = in_float64(bound(name, LLVM, data), *arguments)
    assert_close(found, in_float64(bound(name, reference, data), *arguments), ulps=64, noise=4)


def _mapped(function, x, processor, like=None):
    """An elementwise function, run as a row program."""

    class Map(RowProgram):
        reduces = False

        def class_outputs(self):
            return {"y": "x" if like is None else "b"}

        def emit(self, tile):
            return {"y": function(self, tile["x"])}

    operands = {"x": x} | ({} if like is None else {"b": np.zeros(1, like)})
    return jax.jit(lambda o: kernel.run(Map(), o, (-1,), Tuning(processor=processor)))(operands)[
        "y"
    ]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_elementary_functions(processor, dtype):
    edges = [0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 88.7, 89, 709.7, 710, 1e30, -1e30]
    sizes = np.exp(np.random.default_rng(0).uniform(-30, 6.6, 20000))
    x = np.concatenate([sizes, -sizes, edges]).astype(dtype)
    functions = [
        (lambda program, x: program.exp(-jnp.abs(x)), lambda x: np.exp(-np.abs(x)), 1.5),
        (lambda _, x: jnp.exp(x), np.exp, 1.5),
        (lambda _, x: jnp.log(x), np.log, 1.5),
        (lambda _, x: jnp.tanh(x), np.tanh, 2.5),
    ]
    for ours, true, ulps in functions:
        with jax.enable_x64(True), np.errstate(all="ignore"):
            found, expected = _mapped(ours, x, processor), true(x.astype(np.longdouble))
            assert_close(found, expected, ulps)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_floats_convert_exactly(processor, dtype):
    every = np.arange(2**16, dtype="uint16").view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype("float32")
        np.testing.assert_array_equal(_mapped(lambda _, x: x, every, processor, "float32"), wide)
        ties = wide / 2 + np.roll(wide, 1) / 2
        x = np.concatenate([wide, ties, *(np.nextafter(ties, s * np.inf) for s in (1, -1))])
        x = np.append(x[~(np.abs(x) < 2e-38)], np.float32([65519, 65520, 3.4e38, 0]))
        found = _mapped(lambda _, x: x, x, processor, dtype)
        np.testing.assert_array_equal(f64(found), f64(x.astype(dtype)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-darwin"])
def test_compiles_for_arm(triple, dtype):
    arm = Processor(triple, "generic", frozenset())
    for shape in [(500, 3), (4, 5000)]:
        description = plan_of(jnp.zeros(shape, dtype), processor=arm).description
        assembly = compiler.machine_code(compiler.generate(description)[1], arm, as_assembly=True)
        assert "fmla" in assembly
        assert "sfhf" not in assembly and "hfsf" not in assembly  # no call to a soft-float library


@pytest.mark.parametrize("heads", [1, 16])
def test_segments_compile_for_other_processors(heads):
    operands = {"x": np.zeros((9, heads), jnp.bfloat16), "segment": np.zeros((9, 1), "int32")}
    for processor, sign_of_vectors in [
        (Processor("aarch64-unknown-linux-gnu", "generic", frozenset()), "fmla"),
        (
            Processor(
                "x86_64",
                "x86-64-v4",
                frozenset({"avx2", "avx512bw", "avx512dq", "avx512vl", "avx512f"}),
            ),
            "zmm",
        ),
    ]:
        call = segments.prepare(Softmax(), operands, -2, 3, Tuning(processor=processor), True)
        text = compiler.generate(call.description)[1]
        assert sign_of_vectors in compiler.machine_code(text, processor, as_assembly=True)


def test_a_thousand_shapes_share_a_few_kernels():
    draw = random.Random(0)
    shapes = {tuple(round(2 ** draw.uniform(0, 17)) for _ in "rc") for _ in range(1100)}
    found = {plan_of(jax.ShapeDtypeStruct(shape, "float32")).description for shape in shapes}
    assert len(shapes) > 1000
    assert len(found) < 80


def test_identical_layers_compile_once():
    def model(x):
        for rows in (900, 800, 700):
            x = jaxact.entropy(x[:rows], temperature=3.0)[:, None] * x[:rows]
        return x

    text = jax.jit(model).lower(jnp.zeros((1000, 57))).as_text()
    names = [word for word in text.replace("(", " ").split() if word.startswith("@jaxact_")]
    assert len(names) == 3
    assert len(set(names)) == 1


@pytest.mark.slow
def test_a_second_process_hits_the_cache_and_runs_the_right_kernel(tmp_path):
    script = """if True:
        import os, jax, jaxact, numpy as np
        jax.monitoring.register_event_listener(lambda event, **_: print(event))
        x = np.ones((40, 100), "float32")
        for name in os.environ["ORDER"].split():
            print(name, round(float(np.asarray(getattr(jaxact, name)(x))[0, 0]), 2))
    """
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert "cache_misses" in run_python(script, ORDER="softmax log_softmax", **settings)
    second = run_python(script, ORDER="log_softmax softmax", **settings)
    assert "cache_hits" in second
    assert "cache_misses" not in second
    assert "log_softmax -4.61\n" in second
    assert "\nsoftmax 0.01\n" in second


def test_llvmlite_waits_until_a_kernel_is_lowered():
    script = """if True:
        import sys, jax, jaxact
        traced = jax.jit(jaxact.softmax).trace(jax.numpy.ones((40, 100)))
        print("llvmlite" in sys.modules)
        traced.lower()
        print("llvmlite" in sys.modules)
    """
    assert run_python(script).split() == ["False", "True"]


def test_export_takes_xla():
    x = normal(0, (40, 100))
    exported = jax.export.export(jax.jit(jaxact.softmax))(x)
    assert "jaxact_Softmax" not in exported.mlir_module()
    assert_close(exported.call(x), jaxact.softmax(x))
    with pytest.raises(ValueError, match="exported program"):
        jax.export.export(jax.jit(LLVM.softmax))(x)
