"""The lowering rule: only here are the platform, the chip and the partitioning known."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.backend import get_default_device
from jax.interpreters import mlir

from jaxact._dispatch.operation import Operation, Spelling
from jaxact._dispatch.routes import Choice, Route, Target, choose
from jaxact_kernels import backends, interpreter
from jaxact_kernels.tuning import tuning
from jaxact_kernels.xla import gpu as xla_gpu
from jaxact_kernels.xla import segments
from jaxact_kernels.xla.partitioning import is_auto_partitioned

# Set by `explain`. It is told of each choice, and names a call that stands in for the operation.
Observer = Callable[[Operation, Sequence[ShapedArray], Choice], str]
observer = contextvars.ContextVar[Observer | None]("observer", default=None)


def lower(platform: str, ctx: mlir.LoweringRuleContext, *values: Any, operation: Operation) -> Any:
    operands: Sequence[Any] = ctx.avals_in
    results: Sequence[Any] = ctx.avals_out
    gpus = _gpus(ctx) if platform == "cuda" else []
    target = Target(
        platform,
        frozenset(gpu.compute_capability for gpu in gpus),
        is_auto_partitioned(ctx),
        ctx.module_context.lowering_parameters.for_export,
    )
    choice = choose(operation, operands, target)
    if observe := observer.get():
        return jax.ffi.ffi_lowering(observe(operation, operands, choice))(ctx, *values)

    run: Callable[..., list[Array]] = functools.partial(_run, operation, choice.route, target)
    if choice.route is Route.XLA:
        if not (spelling := _spelling(operation, operands, target)):
            return mlir.lower_fun(operation.formula)(ctx, *values)
        run = functools.partial(operation.formula, run=spelling)
    mesh = results[0].sharding.mesh
    if not target.auto_partitioned and (free_axes := set(mesh.axis_names) - set(mesh.manual_axes)):
        run = jax.shard_map(
            run,
            mesh=mesh,
            in_specs=tuple(operand.sharding.spec for operand in operands),
            out_specs=[result.sharding.spec for result in results],
            axis_names=free_axes,
            check_vma=False,
        )
    # Mosaic generates code for the default device, and for Hopper if that is no GPU.
    with jax.default_device(gpus[0]) if gpus else contextlib.nullcontext():
        return mlir.lower_fun(run)(ctx, *values)


def _spelling(operation: Operation, operands: Sequence[Any], target: Target) -> Spelling | None:
    """The XLA route's form for this target, unless the plain one has to serve."""
    if count := operation.call.segments:
        return functools.partial(
            segments.run, count=count, in_float64=target.platform in ("cpu", "cuda")
        )
    if capability := tuning.get().xla_as_on_gpu:
        target = target._replace(platform="cuda", capabilities=frozenset({capability}))
    if target.platform != "cuda" or operation.transposed or not operation.call.axes:
        return None
    sizes = [size for operand in operands for size in operand.shape]
    if any(jax.export.is_symbolic_dim(size) or size == 0 for size in sizes):
        return None
    # On Explicit axes it runs shard by shard, which is ruled out beside Auto ones.
    if target.auto_partitioned and any(any(operand.sharding.spec) for operand in operands):
        return None
    # An exported program may be called inside one that XLA partitions.
    may_be_split = target.auto_partitioned or target.exported
    return functools.partial(
        xla_gpu.run, capabilities=target.capabilities, auto_partitioned=may_be_split
    )


def _gpus(ctx: mlir.LoweringRuleContext) -> list[Any]:
    """Those that the program may run on. An export has no back end, and takes the default one."""
    backend = ctx.module_context.backend
    devices = backend.devices() if backend else [get_default_device()]
    return [device for device in devices if hasattr(device, "compute_capability")]


def _run(operation: Operation, route: Route, target: Target, *arguments: Array) -> list[Array]:
    assert route.backend is not None
    job = backends.Job(
        route.backend, operation.program, operation.call.axes, tuning.get(), operation.call.segments
    )
    operands = dict(zip(operation.names, arguments, strict=True))
    if route.is_interpreted:
        # The interpreters' effects cannot pass through a lowering rule, but a callback can.
        types = operation.types(operation.outputs, [jax.typeof(each) for each in arguments])
        shapes = {
            slot.name: jax.ShapeDtypeStruct(each.shape, each.dtype)
            for slot, each in zip(operation.outputs, types, strict=True)
        }
        outputs = jax.pure_callback(lambda arrays: interpreter.run(job, arrays), shapes, operands)
    else:
        outputs = backends.run(job, operands, min(target.capabilities, default=None))
    return [outputs[slot.name] for slot in operation.outputs]
