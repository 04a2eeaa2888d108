"""The loop over tiles: chunks of tokens, inside ranges of classes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import ad

from jaxact._head.products import WeightsGradient, product
from jaxact._head.records import Head, Operands, Tokens, Vocabulary
from jaxact._head.tiling import Tiling
from jaxact._rows.opaque_call import opaque_call

# Takes a tile, the index of its first class, and its tokens' share of `extras` and `cotangents`.
# Its first results have a row for each token, and its second a column for each class.
Step = Callable[[Operands, Array, Any, Any], tuple[Any, Any]]
# Takes a chunk of tokens, their results so far, and those of the next range of classes.
Merge = Callable[[Tokens, Any, Any], Any]
# XLA's CPU compiler stores a product before it adds it to a sum, so a wide one goes in pieces.
_PIECE_CLASSES = 8192


def over_tiles(
    head: Head,
    tiling: Tiling,
    step: Step,
    operands: Operands,
    *,
    extras: Any = None,
    cotangents: Any = None,
    merge: Merge | None = None,
) -> tuple[Any, Any]:
    """The results of `step`, for all tokens and for all classes.

    Those per class are summed over the chunks. Those per token are summed over the ranges of
    classes, unless there is a `merge`. A step that is given `cotangents` must be linear in them.
    Its results per class are gradients, which get their operands' dtypes once they are complete.
    """
    tokens, classes = operands.tokens.kept.shape[0], operands.vocabulary.weights[0].shape[1]
    split = functools.partial(_split, tiling.chunks)
    # False makes the added tokens padding, and a half is in range for every option.
    chunked = (
        *jax.tree.map(lambda v: split(0.5 * (v.dtype != bool), v), (operands.tokens, extras)),
        jax.tree.map(functools.partial(split, 0), cotangents),
    )

    def range_of(width: int) -> _ClassRange:
        return _ClassRange(head, tiling, step, merge, operands.vocabulary, width, *chunked)

    widest = range_of(tiling.classes or classes)
    per_token = jax.tree.map(
        lambda zeros: jnp.repeat(zeros[:, None], tiling.chunks, 1), widest.token_zeros
    )
    if tiling.classes is None:
        per_token, per_class = widest.take_in(per_token, 0)
    else:

        def add_range(results: Any, first: Any, width: int) -> Any:
            loop = widest if width == tiling.classes else range_of(width)
            per_token, of_range = loop.take_in(results[0], first)
            put = functools.partial(_put_columns, first)
            return per_token, jax.tree.map(put, results[1], of_range)

        per_class = jax.tree.map(
            lambda zeros: jnp.repeat(zeros[:, :1], classes, 1), widest.rounded(widest.class_zeros)
        )
        per_token, per_class = _over_ranges(
            add_range, (per_token, per_class), classes, tiling.classes
        )
    joined = jax.tree.map(lambda each: jax.lax.collapse(each, 0, 2)[:tokens], per_token)
    return joined, per_class


class _ClassRange:
    """The loop over chunks, for any range of classes of one width."""

    def __init__(
        self,
        head: Head,
        tiling: Tiling,
        step: Step,
        merge: Merge | None,
        vocabulary: Vocabulary,
        width: int,
        tokens: Tokens,
        extras: Any,
        cotangents: Any,
    ) -> None:
        self.head, self.tiling, self.merge, self.width = head, tiling, merge, width
        self.vocabulary, self.tokens, self.cotangents = vocabulary, tokens, cotangents

        def on_tile(vocabulary: Vocabulary, first: Any, index: Array, cotangents: Any) -> Any:
            chunk, *others = _chunk(index, (tokens, extras, cotangents))
            return step(Operands(chunk, vocabulary), first, *others)

        # Traced once, for both its type and the loop.
        example = self.columns(0), jnp.int32(0), jnp.int32(0), cotangents
        self.traced, shapes = jax.make_jaxpr(on_tile, return_shape=True)(*example)
        self.structure = jax.tree.structure(shapes)
        zeros = (ad.instantiate_zeros(ad.Zero(each)) for each in self.traced.out_avals)
        self.token_zeros, of_classes = jax.tree.unflatten(self.structure, zeros)
        self.class_zeros = jax.tree.map(_zeros_for_sum, of_classes, is_leaf=_is_weights_gradient)

    def columns(self, first: Any) -> Vocabulary:
        if self.tiling.classes is None:
            return self.vocabulary
        return jax.tree.map(functools.partial(_columns, first, self.width), self.vocabulary)

    def take_in(self, per_token: Any, first: Any) -> tuple[Any, Any]:
        """The results per token with the classes from `first` taken in, and those classes' own."""
        add_tile = functools.partial(self._add_tile, self.columns(first), jnp.int32(first))

        def body(results: Any, index: Array) -> Any:
            # As one operation, so that neither a derivative of this loop, nor its transpose, nor a
            # caller's checkpoint policy keeps every tile's logits.
            return opaque_call(functools.partial(add_tile, index), (results, self.cotangents))

        per_token, per_class = _fold(body, (per_token, self.class_zeros), self.tiling.chunks)
        return per_token, self.rounded(per_class)

    def _add_tile(self, vocabulary: Vocabulary, first: Array, index: Array, given: Any) -> Any:
        (per_token, per_class), cotangents = given
        found = jaxpr_as_fun(self.traced)(*jax.tree.leaves((vocabulary, first, index, cotangents)))
        of_tokens, of_classes = jax.tree.unflatten(self.structure, found)
        if self.tiling.classes and self.merge:
            merged = self.merge(_chunk(index, self.tokens), _chunk(index, per_token), of_tokens)
            of_tokens = jax.tree.map(functools.partial(jnp.where, first == 0), of_tokens, merged)
        elif self.tiling.classes:
            of_tokens = jax.tree.map(jnp.add, _chunk(index, per_token), of_tokens)
        put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=1)
        per_token = jax.tree.map(put, per_token, of_tokens)
        return per_token, jax.tree.map(self._add, per_class, of_classes)

    def _add(self, total: Array, term: Array | WeightsGradient) -> Array:
        if not isinstance(term, WeightsGradient):
            return total + term

        def multiplied(dx: Array) -> Array:
            return product(self.head.precision, term.hidden, dx, (0, 0))

        def add_piece(total: Array, first: Any, width: int) -> Array:
            piece = _columns(first, width, total) + multiplied(_columns(first, width, term.dx))
            return _put_columns(first, total, piece)

        if self.tiling.chunks == 1:
            return multiplied(term.dx)
        if self.tiling.in_pieces and self.width > _PIECE_CLASSES:
            return _over_ranges(add_piece, total, self.width, _PIECE_CLASSES)
        return total + multiplied(term.dx)

    def rounded(self, per_class: Any) -> Any:
        if self.cotangents is None:
            return per_class
        return jax.tree.map(
            lambda operand, found: None if found is None else found.astype(operand.dtype),
            self.vocabulary,
            per_class,
        )


def _over_ranges(body: Callable[[Any, Any, int], Any], results: Any, size: int, width: int) -> Any:
    """Folds `body` over the first index and the width of each range. The last may be narrower."""
    count, remainder = divmod(size, width)
    results = _fold(lambda results, index: body(results, index * width, width), results, count)
    return body(results, count * width, remainder) if remainder else results


def _fold(body: Callable[[Any, Array], Any], results: Any, count: int) -> Any:
    if count == 1:
        return body(results, jnp.int32(0))
    indices = jnp.arange(count, dtype=jnp.int32)
    return jax.lax.scan(lambda results, index: (body(results, index), None), results, indices)[0]


def _split(count: int, filler: float, value: Array) -> Array:
    """Chunk `i` is every `count`th token from `i`, so that it draws evenly on all devices."""
    tokens, width = value.shape
    size = -(-tokens // count)
    padded = jax.lax.pad(
        value, jnp.full((), filler, value.dtype), [(0, size * count - tokens, 0), (0, 0, 0)]
    )
    return padded.reshape(size, count, width)


def _chunk(index: Array, chunked: Any) -> Any:
    return jax.tree.map(lambda each: jax.lax.dynamic_index_in_dim(each, index, 1, False), chunked)


def _columns(first: Any, width: int, value: Array) -> Array:
    return jax.lax.dynamic_slice_in_dim(value, first, width, 1)


def _put_columns(first: Any, value: Array, columns: Array) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(value, columns, first, 1)


def _is_weights_gradient(value: Any) -> bool:
    return isinstance(value, WeightsGradient)


def _zeros_for_sum(zeros: Array | WeightsGradient) -> Array:
    if not isinstance(zeros, WeightsGradient):
        return zeros
    kind = jax.make_jaxpr(lambda term: product(None, term.hidden, term.dx, (0, 0)))(
        zeros
    ).out_avals[0]
    return ad.instantiate_zeros(ad.Zero(kind))
