"""A row's maximum and its sums in one read, as a variadic reduce that fuses with its producers.

For GPUs only. They reduce in a tree; in a CPU's sequential order the small terms would be lost.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint

from jaxact_kernels.maths import pairwise
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.xla.kernel import shape_of
from jaxact_kernels.xla.one_step import in_one_step

# Along an axis that is not innermost in memory, XLA fuses nothing into a reduce whose state is
# larger than the first of these, unless the axis is no longer than the second. It would write out
# the whole state of every class (JAX 0.10.2 to 0.12.2).
_STRIDED_STATE_BYTES = 8
_STRIDED_CLASSES = 31


def needs_groups(program: RowProgram, tile: Tile, axes: tuple[int, ...]) -> bool:
    """Whether the classes must be reshaped, and reduced a few at a time."""
    return _has_large_state(program, tile) and min(axes) < -len(axes)


def row_state(
    program: RowProgram, tile: Tile, axes: tuple[int, ...], auto_partitioned: bool
) -> Tile:
    """The state of each whole row."""
    shape, in_groups = shape_of(tile), needs_groups(program, tile, axes)
    if _has_large_state(program, tile) and not in_groups and not auto_partitioned:
        # XLA may otherwise keep transposed logits as they lie, with the classes strided. On an
        # Auto mesh, the constraint would gather them.
        row_major = Layout(major_to_minor=tuple(range(len(shape))))
        tile = tile | {"x": with_layout_constraint(tile["x"], row_major)}
    states = in_one_step(functools.partial(pairwise.state_of_each_class, program), tile)
    states = {name: jnp.broadcast_to(value, shape) for name, value in states.items()}
    neutral = pairwise.state_of_no_class(program, tile)
    merge = functools.partial(pairwise.merge_pair, program)
    dimensions = [len(shape) + axis for axis in axes]
    if not in_groups:
        merged = jax.lax.reduce(states, neutral, merge, dimensions)
        states = {name: jnp.expand_dims(value, axes) for name, value in merged.items()}
    for dimension in dimensions:
        while states["max"].shape[dimension] > 1:
            groups = jax.tree.map(functools.partial(_grouped, dimension), states, neutral)
            states = jax.lax.reduce(groups, neutral, merge, [dimension + 1])
    return pairwise.as_row_state(program, states)


def _has_large_state(program: RowProgram, tile: Tile) -> bool:
    state = jax.eval_shape(functools.partial(pairwise.state_of_no_class, program), tile)
    return sum(entry.dtype.itemsize for entry in state.values()) > _STRIDED_STATE_BYTES


def _grouped(dimension: int, value: Array, filler: Array) -> Array:
    """`value` with that dimension split into groups, and the members of each."""
    before, size, after = (
        value.shape[:dimension],
        value.shape[dimension],
        value.shape[dimension + 1 :],
    )
    count = -(-size // _STRIDED_CLASSES)
    members = -(-size // count)
    padding = [(0, (count * members - size) * (each == dimension), 0) for each in range(value.ndim)]
    return jax.lax.pad(value, filler, padding).reshape(*before, count, members, *after)
