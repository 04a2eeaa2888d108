"""Blocks of one cluster that each hold part of a row, and exchange states through shared memory.

The interpreter cannot run this, and no route selects it: only `Tuning(cluster=...)` does.
"""

import itertools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxact_kernels.gpu.plan import THREADS
from jaxact_kernels.gpu.window import Window
from jaxact_kernels.launch import Refs
from jaxact_kernels.maths.operands import Tile

_AXIS = "part"
# A state is stored once for each thread, because a peer's memory is read only as whole vectors.
_LANES = Window(0, 1)


def dimensions(blocks: int) -> dict[str, Any]:
    return {"cluster": (blocks,), "cluster_names": (_AXIS,)}


def scratch(state: dict[str, float]) -> dict[str, Any]:
    buffers = {name: plgpu.SMEM((THREADS,), jnp.float32) for name in state}
    return buffers | {"barrier": plgpu.ClusterBarrier(collective_axes=(_AXIS,))}


def rank() -> Array:
    return lax.axis_index(_AXIS)


def exchange(state: Tile, empty: dict[str, float], refs: Refs, blocks: int) -> Tile:
    """Every block's state, one in each lane. The block must `leave` before it ends."""
    for name, value in state.items():
        refs[name][...] = plgpu.layout_cast(jnp.full((THREADS,), value), _LANES.layout)
    plgpu.barrier_arrive(refs["barrier"])
    plgpu.barrier_wait(refs["barrier"])
    lanes: dict[str, Any] = dict(empty)
    for name, peer in itertools.product(state, range(blocks)):
        theirs = _LANES.load(plgpu.cluster_ref(refs[name], {_AXIS: jnp.int32(peer)}), ...)
        lanes[name] = jnp.where(_LANES.columns() == peer, theirs, lanes[name])
    plgpu.barrier_arrive(refs["barrier"])
    return lanes


def leave(refs: Refs) -> None:
    """Waits until no peer still reads this block's shared memory."""
    plgpu.barrier_wait(refs["barrier"])
