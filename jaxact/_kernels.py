"""The kernel routes, compiled or interpreted."""

import jax
from jax import Array

from jaxact._operation import Operation
from jaxact._routes import Target
from jaxact_kernels import interpreter
from jaxact_kernels.backends import Job, run
from jaxact_kernels.tuning import tuning


def run_kernel(operation: Operation, route: str, target: Target, *arguments: Array) -> list[Array]:
    """The outputs of `operation` by a route other than XLA."""
    mode, backend = ("pallas", "cpu") if route == "llvm" else route.split("_")
    job = Job(backend, operation.program, operation.call.axes, tuning.get())
    operands = dict(zip(operation.names, arguments, strict=True))
    if mode == "pallas":
        outputs = run(job, operands, target.capability, interpret=False)
    else:
        # The interpreters' effects cannot pass through a lowering rule, but a callback can.
        types = operation.types(operation.outputs, [jax.typeof(each) for each in arguments])
        shapes = {
            slot.name: jax.ShapeDtypeStruct(each.shape, each.dtype)
            for slot, each in zip(operation.outputs, types, strict=True)
        }
        outputs = jax.pure_callback(lambda arrays: interpreter.run(job, arrays), shapes, operands)
    return [outputs[slot.name] for slot in operation.outputs]
