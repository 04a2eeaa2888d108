"""Running a function on each device's shard, and the collectives between shards of a row."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxact._arguments import Call
from jaxact_kernels.maths.program import Tile

Outputs = TypeVar("Outputs")

# For each axis of an array, the axis of the logits that it runs along, counted from the end.
Layout = Sequence[int | None]


def vary_alike(operands: Tile) -> Tile:
    """Inside `shard_map`, the operands marked as varying over every axis that any of them does."""
    own = {name: jax.typeof(value).manual_axis_type.varying for name, value in operands.items()}
    every = frozenset().union(*own.values())
    return {
        name: jax.lax.pcast(value, tuple(sorted(every - own[name], key=str)), to="varying")
        if own[name] != every
        else value
        for name, value in operands.items()
    }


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


def shard_total(value: Array, call: Call) -> Array:
    return jax.lax.psum(value, call.axis_name) if call.axis_name else value


def shard_maximum(value: Array, call: Call) -> Array:
    return jax.lax.pmax(value, call.axis_name) if call.axis_name else value


def shard_count(call: Call) -> int:
    return jax.lax.axis_size(call.axis_name) if call.axis_name else 1


def shard_index(call: Call) -> Array | int:
    return jax.lax.axis_index(call.axis_name) if call.axis_name else 0


def on_shards(
    body: Callable[[Call, Tile], Outputs],
    call: Call,
    operands: Tile,
    *,
    per_class: bool = False,
    layouts: Mapping[str, Layout] | None = None,
) -> Outputs:
    """`body(call, operands)`, shard by shard if an operand is sharded over Explicit mesh axes.

    Mesh axes that split the classes join `call.axis_name`. Where operands disagree, the first
    decides. The outputs have one value per row, or per class.
    """
    layouts = {name: range(-value.ndim, 0) for name, value in operands.items()} | dict(
        layouts or {}
    )
    splits: dict[int | None, tuple[Hashable, ...]] = {}
    meshes = []
    for name, value in operands.items():
        sharding = jax.typeof(value).sharding
        for axis, entry in zip(layouts[name], sharding.spec, strict=False):
            if entry is None:
                continue
            meshes.append(sharding.mesh)
            names = entry if isinstance(entry, tuple) else (entry,)
            if axis is not None and not set(names) & set(sum(splits.values(), ())):
                splits.setdefault(axis, names)
    if not meshes:
        return body(call, operands)

    mesh = meshes[0]
    specs = {
        name: PartitionSpec(
            *(
                None if size == 1 else splits.get(axis)
                for axis, size in zip(layouts[name], value.shape, strict=True)
            )
        )
        for name, value in operands.items()
    }
    operands = {
        name: jax.reshard(value, NamedSharding(mesh, specs[name]))
        for name, value in operands.items()
    }
    if not splits:
        return body(call, operands)
    class_splits = sum((splits.get(axis, ()) for axis in call.axes), ())
    local = dataclasses.replace(call, axis_name=call.axis_name + class_splits)
    rank = max(value.ndim for name, value in operands.items() if None not in layouts[name])
    kept = [axis if per_class or axis not in call.axes else None for axis in range(-rank, 0)]
    on_shard: Callable[[Tile], Outputs] = functools.partial(body, local)
    if any(jax.typeof(value).manual_axis_type.varying for value in operands.values()):
        # JAX cannot pass a residual out of a nested shard_map if it varies over the outer one.
        on_shard = jax.checkpoint(on_shard, prevent_cse=False)
    return jax.shard_map(
        on_shard,
        mesh=mesh,
        in_specs=(specs,),
        out_specs=PartitionSpec(*map(splits.get, kept)),
        axis_names=set(sum(splits.values(), ())),
    )(operands)
