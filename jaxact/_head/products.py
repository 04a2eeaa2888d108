"""The matrix products: a tile's logits, and the gradients that follow from theirs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike

from jaxact._head.records import Head, Operands
from jaxact._rows.derivatives import join, split
from jaxact_kernels.maths.precision import widen, working_dtype

AllLogits = tuple[Array, ...]  # one array for each projection


def product(precision: PrecisionLike, left: Array, right: Array, summed: tuple[int, int]) -> Array:
    """A product in the working dtype, summed over one axis of each matrix."""
    dtype = working_dtype(left.dtype)
    if left.dtype != right.dtype:
        left, right = left.astype(dtype), right.astype(dtype)
    dimensions = ((summed[:1], summed[1:]), ((), ()))
    # The precision was settled at the call, and a context may have changed since.
    precision = precision or jax.lax.Precision.DEFAULT
    return jax.lax.dot_general(left, right, dimensions, precision, preferred_element_type=dtype)


class WeightsGradient(NamedTuple):
    """`hidden.T @ dx`, not yet multiplied out, so that the loop can add it to its sum in place."""

    hidden: Array
    dx: Array


def zero_unless(condition: Array | None, value: Array) -> Array:
    return value if condition is None else jnp.where(condition, value, jnp.zeros((), value.dtype))


def project(head: Head, tile: Operands) -> AllLogits:
    def logits(hidden: Array, weights: Array, bias: Array | None) -> Array:
        x = product(head.precision, zero_unless(tile.tokens.kept, hidden), weights, (1, 0))
        return x if bias is None else x + widen(bias)

    return tuple(map(logits, tile.tokens.hidden, tile.vocabulary.weights, tile.vocabulary.biases))


def tile_vjp(
    head: Head, function: Callable[[AllLogits, Operands], Any], tile: Operands, wanted: Operands
) -> tuple[Any, Callable[[Any], Operands], Any]:
    """`jax.vjp` with `has_aux` of a function of a tile's logits, in the `wanted` operands."""
    moved_logits = logits_wanted(wanted)
    moved, fixed = split((project(head, tile), tile), (moved_logits, options_wanted(wanted)))
    value, pullback, aux = jax.vjp(lambda moved: function(*join(moved, fixed)), moved, has_aux=True)

    def gradients(cotangent: Any) -> Operands:
        ((of_logits, of_options),) = pullback(cotangent)
        return with_products(head, of_logits, of_options, tile, wanted)

    return value, gradients, aux


def logits_wanted(wanted: Any) -> tuple[bool, ...]:
    """Which projections are trained. The others cost no product in the backward pass."""
    sides = zip(
        wanted.tokens.hidden, wanted.vocabulary.weights, wanted.vocabulary.biases, strict=True
    )
    return tuple(map(any, sides))


def options_wanted(wanted: Any) -> Operands:
    """`wanted`, without the operands that the logits are made from."""

    def none(flags: Any) -> Any:
        return jax.tree.map(lambda _: False, flags)

    tokens, vocabulary = wanted
    return Operands(
        tokens._replace(hidden=none(tokens.hidden)),
        vocabulary._replace(weights=none(vocabulary.weights), biases=none(vocabulary.biases)),
    )


def with_products(
    head: Head, of_logits: Any, of_options: Any, tile: Operands, wanted: Any
) -> Operands:
    """The options' gradients, with those of the hidden states, the weights and the biases."""
    (tokens, vocabulary), sides = tile, []
    for side, dx in enumerate(of_logits):
        hidden, weights = tokens.hidden[side], vocabulary.weights[side]
        of_hidden = of_weights = of_bias = None
        if wanted.vocabulary.biases[side]:
            of_bias = jnp.sum(dx, 0, keepdims=True)
        # Matrix units round their inputs anyway. float16 would lose small probabilities altogether.
        if dx is not None and not head.precision and hidden.dtype == weights.dtype == jnp.bfloat16:
            dx = dx.astype(jnp.bfloat16)
        if wanted.tokens.hidden[side]:
            # A masked column may hold anything, and zero times NaN is NaN.
            of_hidden = product(head.precision, dx, zero_unless(vocabulary.where, weights), (1, 1))
        if wanted.vocabulary.weights[side]:
            of_weights = WeightsGradient(zero_unless(tokens.kept, hidden), dx)
        sides.append((of_hidden, of_weights, of_bias))
    all_hidden, all_weights, all_biases = zip(*sides, strict=True)
    of_tokens = of_options.tokens._replace(hidden=all_hidden)
    return Operands(
        jax.tree.map(lambda each: zero_unless(tokens.kept, each), of_tokens),
        of_options.vocabulary._replace(weights=all_weights, biases=all_biases),
    )
