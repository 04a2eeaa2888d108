"""The choice of route, for chips that need not be present."""

import jax
import jax.numpy as jnp
import pytest
from jax.core import ShapedArray

from jaxact._dispatch.call import Call, RowFunction
from jaxact._dispatch.operation import Operation
from jaxact._dispatch.primitive import row_operation
from jaxact._dispatch.routes import Route, Target, choose
from jaxact._dispatch.settings import Request
from jaxact_kernels.maths.hardmax import Hardmax
from jaxact_kernels.maths.softmax import Softmax
from jaxact_kernels.maths.statistics import Statistics
from jaxact_kernels.maths.statistics_gradient import StatisticsGradient

H100 = Target("cuda", frozenset({"9.0"}))
FUNCTION = RowFunction("example")
EAGER = {"is_eager": True}
HEAD = {"function": RowFunction("head", makes_logits=True), "program": Statistics()}
GPU_KERNEL = Route.PALLAS_GPU if jax.__version_info__ >= (0, 11, 2) else Route.XLA


def route(target, shape, axis=-1, dtype="float32", program=None, function=FUNCTION, **request):
    request = Request(**{"implementation": "auto", "is_strict": False} | request)
    call = Call(function, (axis,), request, ())
    operation = Operation(program or Softmax(), call, ("x",), (), ())
    return choose(operation, [ShapedArray(shape, jnp.dtype(dtype))], target).route


@pytest.mark.parametrize(
    ("target", "shape", "others", "expected"),
    [
        (Target("cpu"), (30, 10), {}, Route.LLVM),
        (Target("cpu"), (29, 10), {}, Route.XLA),
        (Target("cpu"), (2,), {"is_eager": True}, Route.LLVM),
        (Target("cpu"), (30, 10), {"axis": -2, "dtype": "float16"}, Route.LLVM),
        (Target("cpu"), (30, 10), {"dtype": "float8_e5m2"}, Route.XLA),
        (Target("cpu"), (2**31, 2), {}, Route.LLVM),
        (Target("cpu"), (2**31,), {}, Route.XLA),
        (Target("cpu", exported=True), (30, 10), {}, Route.XLA),
        (Target("cpu", auto_partitioned=True), (30, 10), {}, Route.XLA),
        (H100, (8, 16385), {}, Route.XLA),
        (H100, (8, 16385), EAGER, GPU_KERNEL),
        (H100, (8, 16384), EAGER, Route.XLA),
        (H100, (8, 1024), HEAD, GPU_KERNEL),
        (H100, (8, 1023), HEAD, Route.XLA),
        (H100, (32768, 8), EAGER | {"axis": -2}, Route.XLA),
        (H100, (8, 32768), EAGER | {"program": StatisticsGradient()}, Route.XLA),
        (H100, (8, 32768), EAGER | {"dtype": "float8_e5m2"}, Route.XLA),
        (H100, (8, 4096), {"program": Hardmax(), "implementation": "pallas"}, Route.XLA),
        (H100, (8, 4096), {"implementation": "llvm"}, Route.XLA),
        (Target("cuda", frozenset({"8.0"})), (8, 32768), EAGER, GPU_KERNEL),
        (Target("cuda", frozenset({"7.5"})), (8, 32768), EAGER, Route.XLA),
        (Target("cuda", frozenset({"8.0", "9.0"})), (8, 32768), EAGER, Route.XLA),
        (H100._replace(exported=True), (8, 32768), HEAD, Route.XLA),
        (Target("tpu"), (8, 4096), {}, Route.XLA),
        (Target("tpu"), (8, 4096), {"implementation": "pallas"}, Route.PALLAS_TPU),
        (Target("rocm"), (8, 4096), {}, Route.XLA),
    ],
)
def test_choice(target, shape, others, expected):
    assert route(target, shape, **others) is expected


def test_a_misspelt_operand_is_refused():
    call = Call(FUNCTION, (-1,), Request("xla", is_strict=True), ())
    with pytest.raises(TypeError, match="no operand named wher"):
        row_operation(Softmax(), call, {"x": jnp.ones(3), "wher": jnp.ones(3, bool)})
