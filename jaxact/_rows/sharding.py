"""Running a function on each device's shard, and the collectives between shards of a row."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxact._dispatch.call import Call
from jaxact._rows.opaque_call import recomputed
from jaxact_kernels.maths.precision import widen

Operands = TypeVar("Operands")
Outputs = TypeVar("Outputs")

# For each axis of an array, the axis of the logits that it runs along, counted from the end.
Layout = Sequence[int | None]
# For each axis of the logits, the mesh axes that split it.
_Splits = dict[int | None, tuple[Hashable, ...]]


def shard_total(value: Array, call: Call) -> Array:
    return jax.lax.psum(value, call.axis_name) if call.axis_name else value


def shard_maximum(value: Array, call: Call) -> Array:
    return jax.lax.pmax(value, call.axis_name) if call.axis_name else value


def shard_count(call: Call) -> int:
    return jax.lax.axis_size(call.axis_name) if call.axis_name else 1


def shard_index(call: Call) -> Array | int:
    return jax.lax.axis_index(call.axis_name) if call.axis_name else 0


def on_shards(
    body: Callable[[Call, Operands], Outputs],
    call: Call,
    operands: Operands,
    *,
    per_class: bool = False,
    layouts: Sequence[Layout] = (),
) -> Outputs:
    """`body(call, operands)`, shard by shard if an operand is sharded over Explicit mesh axes.

    Mesh axes that split the classes join `call.axis_name`. Where operands disagree, the first
    decides. The outputs have one value per row, or per class. `layouts` are those of the first
    few operands; the others lie as the logits do.
    """
    arrays, structure = jax.tree.flatten(operands)
    shardings = [jax.typeof(array).sharding for array in arrays]
    mesh = next(
        (each.mesh for each in shardings if any(each.spec.partitions) or each.spec.reduced), None
    )
    if mesh is None:
        return body(call, operands)

    layouts = [*layouts, *(range(-array.ndim, 0) for array in arrays[len(layouts) :])]
    splits = _splits(shardings, layouts)
    specs = [_spec(array, layout, splits) for array, layout in zip(arrays, layouts, strict=True)]
    placed = jax.reshard(arrays, [NamedSharding(mesh, spec) for spec in specs])
    operands = jax.tree.unflatten(structure, placed)
    split_axes = set(sum(splits.values(), ()))
    only_reduced = {name for spec in specs for name in spec.reduced} - split_axes
    if not split_axes | only_reduced:
        return body(call, operands)

    class_splits = sum((splits.get(axis, ()) for axis in call.axes), ())
    local = dataclasses.replace(call, axis_name=call.axis_name + class_splits)

    def on_shard(operands: Operands) -> Outputs:
        outputs = body(local, jax.tree.map(_reduced_as_varying, operands))
        return jax.tree.map(lambda output: first_copy(output, tuple(only_reduced)), outputs)

    if any(jax.typeof(array).manual_axis_type.varying for array in arrays):
        # JAX (to 0.12.2) cannot pass a residual out of a nested shard_map if it varies over the
        # outer one.
        on_shard = recomputed(on_shard)
    rank = -min((axis for layout in layouts for axis in layout if axis is not None), default=0)
    kept = [axis if per_class or axis not in call.axes else None for axis in range(-rank, 0)]
    out_spec = PartitionSpec(*map(splits.get, kept))
    outputs = jax.shard_map(
        on_shard,
        mesh=mesh,
        in_specs=(jax.tree.unflatten(structure, specs),),
        out_specs=out_spec,
        axis_names=split_axes | only_reduced,
    )(operands)
    if not only_reduced:
        return outputs
    return jax.reshard(outputs, NamedSharding(mesh, out_spec.update(reduced=only_reduced)))


def _reduced_as_varying(array: Array) -> Array:
    """A `reduced` operand as each device's own copy, so that its gradient stays unreduced."""
    reduced = tuple(jax.typeof(array).manual_axis_type.reduced)
    return jax.lax.pcast(array, reduced, to="varying") if reduced else array


def first_copy(array: Array, axes: tuple[Hashable, ...]) -> Array:
    """One of the equal results that the devices along `axes` have found."""
    if not axes:
        return array
    own = jnp.where(jax.lax.axis_index(axes) == 0, widen(array), 0)
    return jax.lax.psum(own, axes).astype(array.dtype)


def _splits(shardings: Sequence[Any], layouts: Sequence[Layout]) -> _Splits:
    splits: _Splits = {}
    for sharding, layout in zip(shardings, layouts, strict=True):
        for axis, entry in zip(layout, sharding.spec.partitions, strict=False):
            names = entry if isinstance(entry, tuple) else (entry,)
            is_free = not set(names) & set(sum(splits.values(), ()))
            if entry is not None and axis is not None and is_free:
                splits.setdefault(axis, names)
    return splits


def _spec(array: Array, layout: Layout, splits: _Splits) -> PartitionSpec:
    sizes = zip(layout, array.shape, strict=True)
    entries = [None if size == 1 else splits.get(axis) for axis, size in sizes]
    reduced = jax.typeof(array).sharding.spec.reduced - set(sum(filter(None, entries), ()))
    return PartitionSpec(*entries, reduced=reduced)
