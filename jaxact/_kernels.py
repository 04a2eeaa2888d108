"""The kernel routes, compiled or interpreted. Importing this module imports Pallas."""

import concurrent.futures
import functools

import jax
from jax import Array

from jaxact._operation import Operation
from jaxact._routes import Target
from jaxact_kernels.launch import Rows

# The interpreters keep global state, so the devices of a mesh take turns.
_interpreter = concurrent.futures.ThreadPoolExecutor(1, "jaxact-interpreter")


def run_kernel(operation: Operation, route: str, target: Target, *arguments: Array) -> list[Array]:
    """The outputs of `operation` by a route other than XLA."""
    if route.startswith("pallas_"):
        return _launch(operation, route, target.capability, *arguments)

    # The interpreters' effects cannot pass through a lowering rule, but a callback can.
    def interpret(*arrays: Array) -> list[Array]:
        def work() -> list[Array]:
            return jax.device_get(_jitted_launch(operation, route, None, *jax.device_get(arrays)))

        return _interpreter.submit(work).result()

    types = operation.types(operation.outputs, [jax.typeof(argument) for argument in arguments])
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types]
    return jax.pure_callback(interpret, shapes, *arguments)


def _launch(
    operation: Operation, route: str, capability: str | None, *arguments: Array
) -> list[Array]:
    interpret = route.startswith("interpret_")
    rows = Rows(dict(zip(operation.names, arguments, strict=True)), operation.call.axes)
    # With 64-bit types on, Python numbers would bring them into the kernels.
    with jax.enable_x64(False):
        if route.endswith("_gpu"):
            from jaxact_kernels.gpu import kernel as gpu

            outputs = gpu.run(operation.program, rows, capability, interpret)
        else:
            from jaxact_kernels.tpu import kernel as tpu

            outputs = tpu.run(operation.program, rows, interpret)
    return [outputs[slot.name] for slot in operation.outputs]


_jitted_launch = functools.partial(jax.jit, static_argnums=(0, 1, 2))(_launch)
