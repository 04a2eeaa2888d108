"""A short row's whole operation as one fusion, which XLA compiles with Triton from Ampere on.

XLA starts such a fusion where it finds `x - reduce(x)`, and extends it over what comes before and
after, as long as that has one result (JAX 0.10.2 to 0.12.2).
"""

import zlib

import jax
import jax.numpy as jnp
from jax import Array

from jaxact_kernels.maths.logits import nonempty
from jaxact_kernels.maths.operands import Tile
from jaxact_kernels.maths.program import RowProgram
from jaxact_kernels.maths.softmax import Softmax
from jaxact_kernels.maths.statistics import Statistics
from jaxact_kernels.xla import kernel

MOST_COLUMNS = 16384
_LEAST_CAPABILITY = 8.0


def fits(shape: tuple[int, ...], axes: tuple[int, ...], capabilities: frozenset[str]) -> bool:
    has_triton = all(float(each) >= _LEAST_CAPABILITY for each in capabilities)
    return has_triton and axes == (-1,) and shape[-1] <= MOST_COLUMNS


def run(program: RowProgram, operands: Tile, axes: tuple[int, ...]) -> Tile:
    """As `kernel.run`, for a program that is given whole rows."""
    if isinstance(program, Softmax):  # which has that form already
        return kernel.run(program, operands, axes)
    tile = kernel.whole_tile(operands, -1)
    if "y" in tile:
        # A fusion that began at `y` itself would make XLA store that in float32. The cotangent
        # may be a broadcast, where none begins, so it gets the mask that the program gives it too.
        cotangent = jnp.where(tile["y"] <= 0.0, 0.0, tile["y_cotangent"])
        tile["y_cotangent"] = _start_fusion(cotangent, program)
    tile |= {name: _start_fusion(tile[name], program) for name in ("x", "target_x") if name in tile}
    # Taking the normalisers from an earlier fusion would give that one several results.
    if "rest" in tile:
        tile |= _normaliser(tile, axes)
    if "target_rest" in tile:
        target = _normaliser(tile | {"x": tile["target_x"]}, axes)
        tile |= {f"target_{name}": value for name, value in target.items()}
    return kernel.run_on_tile(program, tile, axes)


def _start_fusion(x: Array, program: RowProgram) -> Array:
    """`x`, less a zero that comes from a reduction."""
    # Each program starts from its own number. XLA would otherwise share this between a forward
    # and a backward pass, and begin no fusion.
    start = jnp.array(zlib.crc32(type(program).__name__.encode()), x.dtype)
    reduced = jax.lax.reduce(x, start, jax.lax.min, (x.ndim - 1,))[..., None]
    return x - reduced.astype(jnp.int32).astype(x.dtype) * 0.0  # an integer is never NaN


def _normaliser(tile: Tile, axes: tuple[int, ...]) -> Tile:
    values = kernel.run_on_tile(Statistics(has_cap="soft_cap" in tile), tile, axes)
    return values | {"log_total": jnp.log1p(nonempty(values["rest"]))}
