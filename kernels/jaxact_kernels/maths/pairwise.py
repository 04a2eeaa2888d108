"""The online reduction for a tree of pairs: each class is a state, and states merge two at a time.

It does what `online.absorb` does, in the form that a compiler's own reduction can take. Such a
reduction knows nothing of rows, so a state also carries what a merge needs of its row.
"""

import jax.numpy as jnp

from jaxact_kernels.maths.logits import capped, scaled
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.precision import lowest
from jaxact_kernels.maths.program import RowProgram, Shift

_CARRIED = ("max", "uncapped_max", "inverse_temperature")


def state_of_each_class(program: RowProgram, tile: Tile) -> Tile:
    """Its "max" is capped, so that a merge needs no tanh, and is `-inf` for no class."""
    peak = program.peak(tile)
    state = program.alone(tile) | {"max": capped(peak, tile)}
    if "soft_cap" in tile:
        state["uncapped_max"] = peak
    if "inverse_temperature" in tile:
        state["inverse_temperature"] = tile["inverse_temperature"]
    return state


def state_of_no_class(program: RowProgram, tile: Tile) -> Tile:
    """The scalar state that changes no other when they merge."""
    neutral = {"x": -jnp.inf, "floor": -jnp.inf, "soft_cap": 1.0, "inverse_temperature": 1.0}
    scalars = {name: jnp.full((), neutral.get(name, 0), each.dtype) for name, each in tile.items()}
    return state_of_each_class(program, scalars | {"where": jnp.bool_(False)})


def merge_pair(program: RowProgram, one: Tile, other: Tile) -> Tile:
    """Only the lower state is rebased, which takes one exponential."""
    one_leads = one["max"] >= other["max"]
    higher = {name: jnp.where(one_leads, one[name], other[name]) for name in one}
    lower = {name: jnp.where(one_leads, other[name], one[name]) for name in one}
    # Unlike the selects, these pass a NaN on.
    peak = higher["max"] = jnp.maximum(one["max"], other["max"])
    trough, floor = jnp.minimum(one["max"], other["max"]), lowest(peak)
    distance = trough - jnp.maximum(peak, floor)
    overtaken = trough < peak if program.counts_ties else jnp.bool_(True)
    shift = Shift(overtaken, jnp.maximum(distance, floor), scaled(distance, higher))
    moved = program.rebase(_sums(lower), shift)
    return higher | {
        name: (jnp.maximum if name in program.maxima else jnp.add)(higher[name], value)
        for name, value in moved.items()
    }


def as_row_state(program: RowProgram, state: Tile) -> Tile:
    """The state of a whole row, as `online.absorb` would have left it."""
    peak = jnp.maximum(state.get("uncapped_max", state["max"]), lowest(state["max"]))
    return program.settled(_sums(state), state["max"]) | {"max": peak}


def _sums(state: Tile) -> Tile:
    return {name: value for name, value in state.items() if name not in _CARRIED}
