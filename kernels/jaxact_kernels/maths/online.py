"""The online reduction: taking tiles into a row's state, and merging the states of its parts."""

import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths.logits import VANISHING_GAP, capped, scaled
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.precision import at_least, lowest, widen
from jaxact_kernels.maths.program import RowProgram, Shift


def _shift(row: Tile, old: Array, new: Array, overtaken: Array) -> Shift:
    moves = overtaken & (old != jnp.inf)
    distance = capped(jnp.where(moves, old, 0.0), row) - capped(jnp.where(moves, new, 0.0), row)
    distance = at_least(distance, lowest(distance))
    return Shift(overtaken, distance, at_least(scaled(distance, row), VANISHING_GAP))


def _rebased(program: RowProgram, row: Tile, state: Tile, peak: Array, overtaken: Array) -> Tile:
    """The sums of `state` relative to `peak`; they stay as they are unless `overtaken`."""
    sums = {name: value for name, value in state.items() if name != "max"}
    return program.rebase(sums, _shift(row, state["max"], peak, overtaken))


def absorb(
    program: RowProgram,
    row: Tile,
    state: Tile | None,
    tiles: Sequence[Tile],
    maximum: Callable[[list[Array]], Array],
    total: Callable[[list[Tile]], Tile],
) -> Tile:
    """The state after `tiles`, given how to reduce their peaks and their terms.

    A tile's optional "valid" entry is False on lanes to leave out.
    """

    def valid(tile: Tile, value: Array, otherwise: float) -> Array:
        return jnp.where(tile["valid"], value, otherwise) if "valid" in tile else value

    peak: Tile = {}
    if program.has_peak:
        top = maximum([valid(tile, program.peak(row | tile), -jnp.inf) for tile in tiles])
        peak["max"] = jnp.maximum(top, lowest(top) if state is None else state["max"])
        if state is not None:
            state = _rebased(program, row, state, peak["max"], state["max"] < peak["max"])

    def valid_terms(tile: Tile) -> Tile:
        terms = program.terms(row | tile | peak)
        return {name: valid(tile, term, 0.0) for name, term in terms.items()}

    sums = total([valid_terms(tile) for tile in tiles])
    return peak | {name: sums[name] if state is None else state[name] + sums[name] for name in sums}


def empty_state(program: RowProgram, operands: Tile) -> dict[str, float]:
    """The state of a row with nothing absorbed."""

    def first_state(tile: Tile) -> Tile:
        only = operator.itemgetter(0)
        return absorb(program, {}, None, [jax.tree.map(widen, tile)], only, only)

    scalars = {name: jax.ShapeDtypeStruct((), value.dtype) for name, value in operands.items()}
    state = jax.eval_shape(first_state, scalars)
    return {name: lowest(value) if name == "max" else 0.0 for name, value in state.items()}


def merge_parts(program: RowProgram, row: Tile, states: Tile, axis: int | None = None) -> Tile:
    """One state from those of a kernel's lanes or blocks. It is not fit to be differentiated.

    The parts lie along `axis`, which stays with size 1. With None, the results are scalars.
    """
    maximum = functools.partial(jnp.max, axis=axis, keepdims=axis is not None)
    total = functools.partial(jnp.sum, axis=axis, keepdims=axis is not None)
    peak: Tile = {}
    if program.has_peak:
        top = peak["max"] = maximum(states["max"])
        states = _rebased(program, row, states, top, states["max"] < top)
    return {n: (maximum if n in program.maxima else total)(v) for n, v in states.items()} | peak


def merge_differentiably(
    program: RowProgram,
    row: Tile,
    states: Tile,
    maximum: Callable[[Array], Array],
    total: Callable[[Array], Array],
) -> Tile:
    """One state from those of a row's parts, whose sums are split into "top" and "below".

    A part with the maximum and most of the mass passes through untouched, and the merged maximum
    moves with it, so that the derivatives of a confident row do not cancel. In any other row the
    maximum is a constant: a light part's derivative would be what the heavy ones leave of 1.
    """
    constant_row, constant = jax.lax.stop_gradient((row, states))
    top = maximum(constant["max"])
    factor = jnp.exp(_shift(constant_row, constant["max"], top, constant["max"] < top).gap)
    mass = jnp.abs(constant["top"] + constant["below"]) * factor
    leads = (constant["max"] == top) & (mass > total(mass) * (2 / 3))
    moving = jnp.where(leads & (top != jnp.inf), states["max"], 0.0)
    peak = top + total(moving - jax.lax.stop_gradient(moving))
    sums = _rebased(program, row, states, peak, ~leads)
    return {name: total(value) for name, value in sums.items()} | {"max": peak}
