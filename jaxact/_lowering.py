"""The lowering rule: only here are the platform, the chip and the partitioning known."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import mlir

from jaxact._kernels import run_kernel
from jaxact._operation import Operation
from jaxact._routes import Route, Target, choose
from jaxact._sharding import is_auto_partitioned

# Told of each route as it is chosen, while `explain` lowers a program.
observer: contextvars.ContextVar[Callable[[Operation, Sequence[ShapedArray], Route], None]] = (
    contextvars.ContextVar("observer", default=lambda *_: None)
)


def lower(platform: str, ctx: mlir.LoweringRuleContext, *values: Any, operation: Operation) -> Any:
    operands: Sequence[Any] = ctx.avals_in
    results: Sequence[Any] = ctx.avals_out
    mesh = results[0].sharding.mesh
    exported = ctx.module_context.lowering_parameters.for_export
    target = Target(platform, _capability(platform, ctx), is_auto_partitioned(ctx), exported)
    route = choose(operation, operands, target)
    observer.get()(operation, operands, route)
    if route.name == "xla":
        return mlir.lower_fun(operation.formula)(ctx, *values)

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
