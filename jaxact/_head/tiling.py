"""How the matrix of logits is cut into tiles."""

import math
from typing import NamedTuple

import jax
from jax.sharding import AxisType

from jaxact._head.records import Head, Operands

# The logits in a chunk of whole rows, and its least tokens. A chunk reads the weights and updates
# their gradient, which on an H100 takes longer than the products under about 930 tokens.
_ROWS_ON_CPU, _ROWS_ON_ACCELERATORS = (2**24, 512), (2**26, 2048)
# Tokens and classes. On a CPU, a tile that stays in the cache is fastest.
_TILE_ON_CPU, _TILE_ON_ACCELERATORS = (2048, 1024), (4096, 4096)


class Tiling(NamedTuple):
    chunks: int  # how many, of tokens
    classes: int | None  # in a tile, if not all
    in_pieces: bool = False  # whether the weights' gradient is added up a few classes at a time


def tiling_for(head: Head, operands: Operands, whole_rows: bool) -> Tiling:
    """Tiles within the caller's limits. Those that are not `whole_rows` may split the classes."""
    tokens, classes = operands.tokens.kept.shape[0], operands.vocabulary.weights[0].shape[1]
    if jax.export.is_symbolic_dim(tokens) or jax.export.is_symbolic_dim(classes):
        return Tiling(-(-tokens // head.most_tokens) if head.most_tokens else 1, None)
    on_cpu, (devices, is_known) = jax.default_backend() == "cpu", _devices_sharing(operands)
    # A slice of sharded classes would be gathered.
    may_slice = devices == 1 and is_known
    if whole_rows or not (may_slice or head.most_classes):
        logits, least = _ROWS_ON_CPU if on_cpu else _ROWS_ON_ACCELERATORS
        share = max(least, logits // max(classes, 1)) // len(operands.vocabulary.weights)
        size = head.most_tokens or devices * share
        return Tiling(_chunk_count(tokens, size), None, in_pieces=on_cpu and may_slice)
    usual_tokens, usual_classes = _TILE_ON_CPU if on_cpu else _TILE_ON_ACCELERATORS
    count = _chunk_count(tokens, head.most_tokens or usual_tokens)
    width = head.most_classes or usual_classes * max(1, usual_tokens * count // max(tokens, 1))
    return Tiling(count, width if width < classes else None)


def _chunk_count(tokens: int, size: int) -> int:
    least = max(1, math.ceil(tokens / size))
    # A count that divides the tokens saves a padded copy of the hidden states.
    return next((count for count in range(least, least * 5 // 4 + 2) if tokens % count == 0), least)


def _devices_sharing(operands: Operands) -> tuple[int, bool]:
    """How many devices XLA may split these arrays over, and whether their types settle that."""
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(operands)]
    mesh = max(meshes, key=lambda mesh: not mesh.empty)
    sizes = [
        n for kind, n in zip(mesh.axis_types, mesh.axis_sizes, strict=True) if kind == AxisType.Auto
    ]
    # `jit(in_shardings=...)` splits arrays whose types show no mesh.
    return math.prod(sizes), not mesh.empty or jax.device_count() == 1
