"""Who decides how an operation is split over devices."""

from typing import Any

from jax.interpreters import mlir
from jax.sharding import AxisType


def is_auto_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA, and not the types, decides how the operation being lowered is split."""
    result: Any = ctx.avals_out[0]
    mesh, context = result.sharding.mesh, ctx.module_context.axis_context
    if not mesh.empty:
        axes = zip(mesh.axis_types, mesh.axis_sizes, strict=True)
        return any(kind == AxisType.Auto and size > 1 for kind, size in axes)
    if isinstance(context, mlir.SPMDAxisContext):
        return set(context.manual_axes) != set(context.mesh.axis_names)
    return context.num_devices > 1
