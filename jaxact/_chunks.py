"""Functions of `hidden @ weights` that hold one chunk of tokens' logits at a time."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike

from jaxact._arguments import Call
from jaxact._derivatives import Backward, differentiable, recomputed, times
from jaxact._label_losses import label_loss
from jaxact._statistics import local_statistics, statistics
from jaxact_kernels.maths.program import Tile, widen, working_dtype
from jaxact_kernels.maths.statistics import Statistics

# Operands of shape (features, classes) or (1, classes). All others have one row per token.
SHARED = frozenset({"projection", "bias", "weights", "where"})
_PROJECTED = frozenset({"hidden", "projection", "bias"})

# Each chunk also reads the projection and updates its gradient, so small chunks waste bandwidth.
_CHUNK_LOGITS = 2**26
_LEAST_CHUNK_TOKENS = 256


class Head(NamedTuple):
    """The static side of a call to a fused linear function."""

    call: Call
    program: Statistics
    precision: PrecisionLike
    chunk_size: int | None


def _chunk_count(head: Head, tokens: int, classes: int) -> int:
    if jax.export.is_symbolic_dim(tokens) or jax.export.is_symbolic_dim(classes):
        return 1 if head.chunk_size is None else -(-tokens // head.chunk_size)
    size = head.chunk_size or max(_LEAST_CHUNK_TOKENS, _CHUNK_LOGITS // max(classes, 1))
    least = max(1, math.ceil(tokens / size))
    # A count that divides the tokens saves a padded copy of the hidden states.
    return next((count for count in range(least, least * 5 // 4 + 2) if tokens % count == 0), least)


def _over_chunks(head: Head, step: Callable[[Tile], tuple[Tile, Tile]], operands: Tile) -> Tile:
    """Runs `step` on each chunk. Its first results have a row per token; its second are summed.

    Chunk `i` of `n` is every `n`th token from `i`, so that it draws evenly on all devices when
    the tokens are sharded.
    """
    tokens = operands["hidden"].shape[0]
    count = _chunk_count(head, tokens, operands["projection"].shape[1])
    if count == 1:
        per_token, summed = step(operands)
        return per_token | summed
    size = -(-tokens // count)
    shared = {name: value for name, value in operands.items() if name in SHARED}

    def split(name: str, value: Array) -> Array:
        # Zeros make "keep" False, and so the added tokens padding; the scale must stay usable.
        filler = jnp.full((), name in ("scale", "cap"), value.dtype)
        padded = jax.lax.pad(value, filler, [(0, size * count - tokens, 0), (0, 0, 0)])
        return padded.reshape(size, count, value.shape[1])

    chunks = {name: split(name, value) for name, value in operands.items() if name not in SHARED}

    # Without the checkpoint, transposing this loop would keep every chunk's logits.
    @recomputed
    def chunk_step(index: Array) -> tuple[Tile, Tile]:
        take = functools.partial(jax.lax.dynamic_index_in_dim, index=index, axis=1, keepdims=False)
        return step(jax.tree.map(take, chunks) | shared)

    def add_chunk(totals: Tile, index: Array) -> tuple[Tile, Tile]:
        per_token, summed = chunk_step(index)
        return jax.tree.map(jnp.add, totals, summed), per_token

    zeros = jax.tree.map(jnp.zeros_like, chunk_step(jnp.int32(0))[1])  # only its type is used
    summed, stacked = jax.lax.scan(add_chunk, zeros, jnp.arange(count, dtype=jnp.int32))
    joined = {
        n: v.swapaxes(0, 1).reshape(size * count, v.shape[2])[:tokens] for n, v in stacked.items()
    }
    return joined | summed


def _product(head: Head, left: Array, right: Array, contracted: tuple[int, int]) -> Array:
    dtype = working_dtype(left.dtype)
    if left.dtype != right.dtype:
        left, right = left.astype(dtype), right.astype(dtype)
    dimensions = ((contracted[:1], contracted[1:]), ((), ()))
    return jax.lax.dot_general(
        left, right, dimensions, head.precision, preferred_element_type=dtype
    )


def _kept_hidden(chunk: Tile) -> Array:
    return jnp.where(chunk["keep"], chunk["hidden"], jnp.zeros((), chunk["hidden"].dtype))


def _with_logits(head: Head, chunk: Tile) -> Tile:
    x = _product(head, _kept_hidden(chunk), chunk["projection"], (1, 0))
    if "bias" in chunk:
        x += widen(chunk["bias"])
    return {name: value for name, value in chunk.items() if name not in _PROJECTED} | {"x": x}


def _pull_back(
    head: Head,
    of_logits: Callable[[Tile], Tile],
    chunk: Tile,
    cotangents: Callable[[Tile], Tile],
    wanted: frozenset[str],
) -> tuple[Tile, Tile, Tile]:
    """The value of `of_logits` on a chunk, the per-token gradients, and the shared ones."""
    tile = _with_logits(head, chunk)
    moved = {name: tile[name] for name in wanted - _PROJECTED | {"x"}}
    value, pullback = jax.vjp(lambda moved: of_logits(tile | moved), moved)
    (gradients,) = pullback(cotangents(value))
    dx = gradients.pop("x")
    if "bias" in wanted:
        gradients["bias"] = jnp.sum(dx, 0, keepdims=True)
    # Matrix units round their inputs anyway. float16 would lose small probabilities altogether.
    if (
        head.precision is None
        and chunk["hidden"].dtype == chunk["projection"].dtype == jnp.bfloat16
    ):
        dx = dx.astype(jnp.bfloat16)
    if "hidden" in wanted:
        gradients["hidden"] = _product(head, dx, chunk["projection"], (1, 1))
    if "projection" in wanted:
        gradients["projection"] = _product(head, _kept_hidden(chunk), dx, (0, 0))
    shared = {name: gradients.pop(name) for name in wanted & SHARED}
    return value, gradients, shared


def _for_kept_tokens(gradients: Tile, operands: Tile) -> Tile:
    keep = operands["keep"]
    return {n: g if n in SHARED else jnp.where(keep, g, 0.0) for n, g in gradients.items()}


def _statistics_forward(head: Head, operands: Tile) -> Tile:
    def step(chunk: Tile) -> tuple[Tile, Tile]:
        return local_statistics(head.call, _with_logits(head, chunk), head.program), {}

    return _over_chunks(head, step, operands)


def _statistics_backward(head: Head, step: Backward) -> Tile:
    def chunk_step(chunk: Tile) -> tuple[Tile, Tile]:
        known = {name: chunk["saved " + name] for name in step.saved}
        cotangents = {name: chunk["cotangent " + name] for name in step.saved}
        of_logits = functools.partial(
            local_statistics, head.call, program=head.program, known=known
        )
        return _pull_back(head, of_logits, chunk, lambda _: cotangents, step.wanted)[1:]

    rows = {"saved " + name: value for name, value in step.saved.items()}
    rows |= {"cotangent " + name: value for name, value in step.cotangents.items()}
    return _for_kept_tokens(_over_chunks(head, chunk_step, step.operands | rows), step.operands)


def _chunk_total(head: Head, tile: Tile) -> Tile:
    losses = label_loss(tile | statistics(head.call, tile, head.program))
    if "token_weights" in tile:
        losses = times(tile["token_weights"], losses)
    return {"total": jnp.sum(losses, keepdims=True)}


def _total_forward(head: Head, operands: Tile) -> Tile:
    return _over_chunks(
        head, lambda chunk: ({}, _chunk_total(head, _with_logits(head, chunk))), operands
    )


def _total_with_gradients(head: Head, operands: Tile, wanted: frozenset[str]) -> tuple[Tile, Tile]:
    """A total has one cotangent, so its gradients can be formed while the logits are at hand."""

    def step(chunk: Tile) -> tuple[Tile, Tile]:
        ones = functools.partial(jax.tree.map, jnp.ones_like)
        total, per_token, shared = _pull_back(
            head, functools.partial(_chunk_total, head), chunk, ones, wanted
        )
        return per_token, total | shared

    gradients = _over_chunks(head, step, operands)
    return {"total": gradients.pop("total")}, gradients


def _total_backward(_: Head, step: Backward) -> Tile:
    scaled = {name: step.cotangents["total"] * gradient for name, gradient in step.saved.items()}
    return _for_kept_tokens(scaled, step.operands)


# The local statistics of each token: four matrix products for value and gradient.
projected_statistics = differentiable(_statistics_forward, _statistics_backward)
# The sum of the weighted losses, when this device has all the classes: three products.
projected_total = differentiable(_total_forward, _total_backward, _total_with_gradients)
