"""The lowering rule: only here are the platform, the chip and the partitioning known."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import mlir
from jax.sharding import AxisType

from jaxact._kernels import run_kernel
from jaxact._operation import Operation
from jaxact._routes import Route, Target, choose

# Told of each route as it is chosen, while `explain` lowers a program.
observer: contextvars.ContextVar[Callable[[Operation, Sequence[ShapedArray], Route], None]] = (
    contextvars.ContextVar("observer", default=lambda *_: None)
)


def lower(platform: str, ctx: mlir.LoweringRuleContext, *values: Any, operation: Operation) -> Any:
    operands: Sequence[Any] = ctx.avals_in
    results: Sequence[Any] = ctx.avals_out
    mesh = results[0].sharding.mesh
    target = Target(platform, _capability(platform, ctx), _is_auto_partitioned(mesh, ctx))
    route = choose(operation, operands, target)
    observer.get()(operation, operands, route)
    if route.name == "xla":
        sizes = [size for operand in operands for size in operand.shape]
        sharded = target.auto_partitioned or any(results[0].sharding.spec)
        known = not sharded and not any(map(jax.export.is_symbolic_dim, sizes))
        formula = functools.partial(operation.formula, on_cpu=platform == "cpu" and known)
        return mlir.lower_fun(formula)(ctx, *values)

    run: Callable[..., list[Array]] = functools.partial(run_kernel, operation, route.name, target)
    if free_axes := set(mesh.axis_names) - set(mesh.manual_axes):
        run = jax.shard_map(
            run,
            mesh=mesh,
            in_specs=tuple(operand.sharding.spec for operand in operands),
            out_specs=[result.sharding.spec for result in results],
            axis_names=free_axes,
            check_vma=False,
        )
    return mlir.lower_fun(run)(ctx, *values)


def _capability(platform: str, ctx: mlir.LoweringRuleContext) -> str | None:
    backend = ctx.module_context.backend
    if platform != "cuda" or ctx.module_context.lowering_parameters.for_export or not backend:
        return None
    return None if backend.platform == "cpu" else backend.devices()[0].compute_capability


def _is_auto_partitioned(mesh: jax.sharding.AbstractMesh, ctx: mlir.LoweringRuleContext) -> bool:
    if not mesh.empty:
        axes = zip(mesh.axis_types, mesh.axis_sizes, strict=True)
        return any(kind == AxisType.Auto and size > 1 for kind, size in axes)
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        return set(context.manual_axes) != set(context.mesh.axis_names)
    return context.num_devices > 1
