"""A loss for each token, from any function of its logits, with the derivative rules for a loop."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxact._head.loop import over_tiles
from jaxact._head.products import AllLogits, project, tile_vjp, zero_unless
from jaxact._head.records import Head, Operands
from jaxact._head.tiling import Tiling, tiling_for
from jaxact._rows.derivatives import Backward, differentiable
from jaxact._rows.opaque_call import opaque_call


class Objective(NamedTuple):
    head: Head
    # Takes a tile's logits, the tile and its first class. Returns each token's loss, and any values
    # per token that have no gradient.
    losses: Callable[[AllLogits, Operands, Array], tuple[Array, Any]]
    needs_whole_rows: bool  # or else the losses of ranges of classes add up

    def tiling(self, operands: Operands) -> Tiling:
        return tiling_for(self.head, operands, self.needs_whole_rows)

    def vjp(self, tile: Operands, first: Array, wanted: Any) -> Any:
        return tile_vjp(self.head, lambda x, tile: self.losses(x, tile, first), tile, wanted)


def _forward(objective: Objective, operands: Operands) -> tuple[Array, Any]:
    def step(tile: Operands, first: Array, *_: None) -> tuple[Any, None]:
        return objective.losses(project(objective.head, tile), tile, first), None

    return over_tiles(objective.head, objective.tiling(operands), step, operands)[0]


def _losses_backward(objective: Objective, step: Backward[Operands, Array]) -> Operands:
    def gradients(tile: Operands, first: Array, _: None, cotangent: Array) -> Any:
        return objective.vjp(tile, first, step.wanted)[1](cotangent)

    head, operands = objective.head, step.operands
    tiling = objective.tiling(operands)
    return Operands(*over_tiles(head, tiling, gradients, operands, cotangents=step.cotangents))


def _total_forward(objective: Objective, operands: Operands) -> tuple[Array, Any]:
    losses, metrics = _forward(objective, operands)
    return jnp.sum(losses, keepdims=True), metrics


def _total_with_gradients(objective: Objective, operands: Operands, wanted: Any) -> Any:
    """A total has one cotangent, so its gradients can be formed while the logits are at hand."""

    def step(tile: Operands, first: Array, *_: None) -> tuple[Any, Any]:
        losses, pullback, metrics = objective.vjp(tile, first, wanted)
        of_tokens, of_vocabulary = pullback(jnp.ones_like(losses))
        return (losses, metrics, of_tokens), of_vocabulary

    # As one operation, or a policy that saves everything would keep the sums after every tile.
    loop = functools.partial(over_tiles, objective.head, objective.tiling(operands), step)
    found = opaque_call(loop, operands)
    (losses, metrics, of_tokens), of_vocabulary = found
    return (jnp.sum(losses, keepdims=True), metrics), (of_tokens, of_vocabulary)


def _total_backward(_: Objective, step: Backward[Operands, tuple[Array, Any]]) -> Operands:
    of_tokens, of_vocabulary = jax.tree.map(lambda each: step.cotangents[0] * each, step.saved)
    kept = step.operands.tokens.kept  # the cotangent may have overflowed
    return Operands(jax.tree.map(lambda each: zero_unless(kept, each), of_tokens), of_vocabulary)


# Each token's loss. Its backward pass computes the logits again, and is that of ordinary autodiff,
# so the objective may hold collectives.
projected_losses = differentiable(lambda *both: _forward(*both)[0], _losses_backward)
# Their sum, and the other values. It computes the logits once, and may hold no collective.
projected_total = differentiable(
    _total_forward, _total_backward, _total_with_gradients, has_aux=True
)
