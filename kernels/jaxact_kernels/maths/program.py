"""What a row operation tells a back end, and the online reduction that every back end runs."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

# Named arrays that broadcast against each other. An option that is off has no entry.
Tile = dict[str, Array]

# The operands that can differ along a row. All others hold one value per row.
CLASS_OPERANDS = frozenset({"x", "target_x", "y", "g", "where", "weights", "b"})
_LOGITS = ("x", "target_x")


def _exp(x: Array) -> Array:  # `jnp.exp` itself cannot be pickled for the interpreter
    return jnp.exp(x)


@dataclasses.dataclass(frozen=True)
class RowProgram:
    """A row operation in up to four elementwise steps: `peak`, `terms`, `finish` and `emit`.

    A back end moves the data and does the reductions. Its state for a row is the sums of the
    `terms` so far, and under "max" the largest `peak` so far, to which those sums are relative.
    """

    has_peak: ClassVar[bool] = False
    reduces: ClassVar[bool] = True
    # Terms, never negative, of which the largest is kept in place of the sum.
    maxima: ClassVar[frozenset[str]] = frozenset()

    # Called on gaps only, which are never positive, so a back end may bring a cheaper one.
    exp: Callable[[Array], Array] = dataclasses.field(default=_exp, kw_only=True, repr=False)

    def row_outputs(self) -> tuple[str, ...]:
        """Those results of `finish` that the caller receives."""
        return ()

    def class_outputs(self) -> dict[str, str]:
        """The results of `emit`, each with the operand whose dtype it is rounded to."""
        return {}

    def peak(self, tile: Tile) -> Array:
        """The values whose maximum the terms are relative to."""
        raise NotImplementedError

    def terms(self, tile: Tile) -> Tile:
        """The values to sum along the row. With a peak, `tile["max"]` holds its maximum."""
        raise NotImplementedError

    def rebase(self, sums: Tile, gap: Array, overtaken: Array) -> Tile:
        """The sums relative to a new maximum, from which the old one lies at `gap` <= 0."""
        raise NotImplementedError

    def finish(self, row: Tile, state: Tile) -> Tile:
        """Values per row, from the per-row operands and the final state."""
        return state

    def emit(self, tile: Tile) -> Tile:
        """Values per class. The tile includes the results of `finish`."""
        return {}


def working_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The dtype to compute in: float32 for every narrower float."""
    return jnp.dtype(dtype if jnp.dtype(dtype).itemsize > 4 else jnp.float32)


def widen(x: Array) -> Array:
    """Floats in their working dtype, anything else unchanged."""
    return x.astype(working_dtype(x.dtype)) if jnp.issubdtype(x.dtype, jnp.floating) else x


def pinned(x: Array) -> Array:
    """`widen` for XLA, which may otherwise skip the rounding that made `x` for just some readers.

    One pass would then see logits that differ from those whose maximum another pass took.
    """
    wide = widen(x)
    return (
        wide
        if wide.dtype == x.dtype
        else jax.lax.reduce_precision(wide, 8, jnp.finfo(x.dtype).nmant)
    )


def narrow(x: Array, dtype: DTypeLike) -> Array:
    """`x` rounded to `dtype`, saturating if that has no infinity."""
    if not np.isinf(np.array(np.inf).astype(dtype)):
        x = jnp.clip(x, float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max))
    return x.astype(dtype)


def whole_tile(operands: Tile, axis: int | None) -> Tile:
    """Whole arrays as one tile, with their columns counted along `axis`."""
    tile = {name: (pinned if name in _LOGITS else widen)(value) for name, value in operands.items()}
    tile["column"] = jnp.int32(0)
    if "x" in tile and axis is not None:
        shape = [1] * tile["x"].ndim
        shape[axis] = tile["x"].shape[axis]
        tile["column"] = jax.lax.broadcasted_iota(jnp.int32, shape, axis % len(shape))
    return tile


def lowest(x: Array) -> float:
    """The least finite value. As the maximum of an empty row it keeps `-inf - max` from NaN."""
    return float(jnp.finfo(x.dtype).min)


def scaled(value: Array, tile: Tile) -> Array:
    """`value` over the temperature."""
    return value * tile["scale"] if "scale" in tile else value


def rebased(program: RowProgram, row: Tile, state: Tile, peak: Array, overtaken: Array) -> Tile:
    """The sums of `state` relative to `peak`; they stay as they are unless `overtaken`."""
    old, floor = state["max"], lowest(peak)
    moves = overtaken & (old != jnp.inf)
    difference = jnp.where(moves, old, 0.0) - jnp.where(moves, peak, 0.0)
    gap = jnp.maximum(scaled(jnp.maximum(difference, floor), row), floor)
    sums = {name: value for name, value in state.items() if name != "max"}
    return program.rebase(sums, gap, overtaken)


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
            state = rebased(program, row, state, peak["max"], state["max"] < peak["max"])
    sums = total(
        [
            {
                name: valid(tile, term, 0.0)
                for name, term in program.terms(row | tile | peak).items()
            }
            for tile in tiles
        ]
    )
    return peak | {name: sums[name] if state is None else state[name] + sums[name] for name in sums}


def empty_state(program: RowProgram, operands: Tile) -> dict[str, float]:
    """The state of a row with nothing absorbed."""

    def first_state(tile: Tile) -> Tile:
        only = operator.itemgetter(0)
        return absorb(program, {}, None, [jax.tree.map(widen, tile)], only, only)

    scalars = {name: jax.ShapeDtypeStruct((), value.dtype) for name, value in operands.items()}
    state = jax.eval_shape(first_state, scalars)
    return {name: lowest(value) if name == "max" else 0.0 for name, value in state.items()}


def merge(
    program: RowProgram,
    row: Tile,
    states: Tile,
    maximum: Callable[[Array], Array],
    total: Callable[[Array], Array],
) -> Tile:
    """One state from those of a row's parts, over which `maximum` and `total` reduce.

    Ordinary autodiff applies. A part that alone holds the maximum passes through untouched, so
    that the derivatives of a confident row do not cancel.
    """
    peak: Tile = {}
    if program.has_peak:
        own = states["max"]
        top = maximum(jax.lax.stop_gradient(own))
        leads = ~(own < top)
        alone = total(leads.astype(jnp.int32)) == 1
        leaders = total(jnp.where(leads, own, 0.0))
        peak["max"] = jnp.where(alone | jnp.isnan(leaders), leaders, top)
        if "scale" in row:  # an empty part's gap would overflow in the temperature's derivative
            constant = jax.lax.stop_gradient(row["scale"])
            row = {"scale": jnp.where(own == lowest(own), constant, row["scale"])}
        states = rebased(program, row, states, peak["max"], ~(leads & alone))
    return {name: total(value) for name, value in states.items()} | peak


def merge_parts(program: RowProgram, row: Tile, states: Tile, axis: int | None = None) -> Tile:
    """`merge` for a kernel's lanes or blocks, where nothing is differentiated.

    The parts lie along `axis`, which stays with size 1. With None, the results are scalars.
    """
    maximum = functools.partial(jnp.max, axis=axis, keepdims=axis is not None)
    total = functools.partial(jnp.sum, axis=axis, keepdims=axis is not None)
    peak: Tile = {}
    if program.has_peak:
        top = peak["max"] = maximum(states["max"])
        states = rebased(program, row, states, top, states["max"] < top)
    return {n: (maximum if n in program.maxima else total)(v) for n, v in states.items()} | peak
