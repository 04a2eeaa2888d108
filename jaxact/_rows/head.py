"""Functions of `hidden @ projection` that hold one chunk of tokens' logits at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike

from jaxact._dispatch.call import Call
from jaxact._rows.chunk_loop import chunk_count, over_chunks
from jaxact._rows.derivatives import Backward, differentiable, join, split
from jaxact._rows.label_losses import label_loss
from jaxact._rows.linear_call import linear_call
from jaxact._rows.records import Labels, Logits, LossOptions, RowStatistics
from jaxact._rows.statistics import local_statistics, whole_rows
from jaxact_kernels.maths.precision import widen, working_dtype
from jaxact_kernels.maths.statistics import Statistics


class Head(NamedTuple):
    """The static side of a call to a fused linear function."""

    call: Call
    program: Statistics
    precision: PrecisionLike
    chunk_size: int | None


class Tokens(NamedTuple):
    """The operands with a row for each token."""

    hidden: Array
    labels: Labels
    inverse_temperature: Array | None
    soft_cap: Array | None
    options: LossOptions


class Vocabulary(NamedTuple):
    """The operands with a column for each class."""

    projection: Array
    bias: Array | None
    where: Array | None
    class_weights: Array | None


class HeadOperands(NamedTuple):
    tokens: Tokens
    vocabulary: Vocabulary


def token_losses(head: Head, tokens: Tokens, local: RowStatistics) -> Array:
    values = whole_rows(head.call, head.program, local, tokens.inverse_temperature, tokens.labels)
    return label_loss(values, tokens.inverse_temperature, tokens.labels, tokens.options)


def _count(head: Head, operands: HeadOperands) -> int:
    tokens, classes = operands.tokens.hidden.shape[0], operands.vocabulary.projection.shape[1]
    return chunk_count(tokens, classes, head.chunk_size)


def _product(head: Head, left: Array, right: Array, contracted: tuple[int, int]) -> Array:
    dtype = working_dtype(left.dtype)
    if left.dtype != right.dtype:
        left, right = left.astype(dtype), right.astype(dtype)
    dimensions = ((contracted[:1], contracted[1:]), ((), ()))
    return jax.lax.dot_general(
        left, right, dimensions, head.precision, preferred_element_type=dtype
    )


def _zero_unless(condition: Array | None, value: Array) -> Array:
    return value if condition is None else jnp.where(condition, value, jnp.zeros((), value.dtype))


def _project(head: Head, chunk: HeadOperands) -> Array:
    hidden, vocabulary = (
        _zero_unless(chunk.tokens.labels.kept, chunk.tokens.hidden),
        chunk.vocabulary,
    )
    x = _product(head, hidden, vocabulary.projection, (1, 0))
    return x if vocabulary.bias is None else x + widen(vocabulary.bias)


def _statistics(
    head: Head, x: Array, chunk: HeadOperands, known: RowStatistics | None = None
) -> RowStatistics:
    tokens, vocabulary = chunk
    logits = Logits(x, vocabulary.where, tokens.inverse_temperature, tokens.soft_cap)
    return local_statistics(
        head.call,
        logits,
        head.program,
        gap_weights=vocabulary.class_weights,
        labels=tokens.labels,
        known=known,
    )


def _total(head: Head, x: Array, chunk: HeadOperands) -> Array:
    return jnp.sum(token_losses(head, chunk.tokens, _statistics(head, x, chunk)), keepdims=True)


def _chunk_vjp(
    head: Head, of_logits: Callable[[Array, HeadOperands], Any], chunk: HeadOperands, wanted: Any
) -> tuple[Any, Callable[[Any], HeadOperands]]:
    """`jax.vjp` of `of_logits` on a chunk, with the products' gradients in the working dtype."""
    (tokens, vocabulary), (per_token, shared) = chunk, wanted
    options = HeadOperands(
        per_token._replace(hidden=False),
        shared._replace(projection=False, bias=shared.bias and False),
    )
    moved, fixed = split(chunk, options)
    value, pullback = jax.vjp(
        lambda x, moved: of_logits(x, join(moved, fixed)), _project(head, chunk), moved
    )

    def gradients(cotangent: Any) -> HeadOperands:
        dx, (of_tokens, of_vocabulary) = pullback(cotangent)
        if shared.bias:
            of_vocabulary = of_vocabulary._replace(bias=jnp.sum(dx, 0, keepdims=True))
        # Matrix units round their inputs anyway. float16 would lose small probabilities altogether.
        dtypes = {tokens.hidden.dtype, vocabulary.projection.dtype}
        if head.precision is None and dtypes == {jnp.dtype(jnp.bfloat16)}:
            dx = dx.astype(jnp.bfloat16)
        if per_token.hidden:
            # A masked column may hold anything, and zero times NaN is NaN.
            projection = _zero_unless(vocabulary.where, vocabulary.projection)
            of_tokens = of_tokens._replace(hidden=_product(head, dx, projection, (1, 1)))
        if shared.projection:
            hidden = _zero_unless(tokens.labels.kept, tokens.hidden)
            of_vocabulary = of_vocabulary._replace(projection=_product(head, hidden, dx, (0, 0)))
        return HeadOperands(of_tokens, of_vocabulary)

    return value, gradients


def _for_kept_tokens(gradients: Any, operands: HeadOperands) -> HeadOperands:
    only_kept = functools.partial(_zero_unless, operands.tokens.labels.kept)
    return HeadOperands(jax.tree.map(only_kept, gradients[0]), gradients[1])


def _statistics_forward(head: Head, operands: HeadOperands) -> RowStatistics:
    def step(tokens: Tokens) -> tuple[RowStatistics, None]:
        chunk = operands._replace(tokens=tokens)
        return _statistics(head, _project(head, chunk), chunk), None

    return over_chunks(step, operands.tokens, _count(head, operands))[0]


def _statistics_backward(head: Head, step: Backward[HeadOperands, RowStatistics]) -> HeadOperands:
    def chunk_step(per_token: tuple[Tokens, RowStatistics, RowStatistics]) -> HeadOperands:
        tokens, known, cotangents = per_token

        def gradients(cotangents: RowStatistics) -> HeadOperands:
            of_logits = functools.partial(_statistics, head, known=known)
            chunk = step.operands._replace(tokens=tokens)
            return _chunk_vjp(head, of_logits, chunk, step.wanted)[1](cotangents)

        # Forward mode transposes this loop, which would otherwise keep every chunk's logits.
        return linear_call(gradients, cotangents)

    per_token = step.operands.tokens, step.saved, step.cotangents
    gradients = over_chunks(chunk_step, per_token, _count(head, step.operands), checkpoint=False)
    return _for_kept_tokens(gradients, step.operands)


def _total_forward(head: Head, operands: HeadOperands) -> Array:
    def step(tokens: Tokens) -> tuple[None, Array]:
        chunk = operands._replace(tokens=tokens)
        return None, _total(head, _project(head, chunk), chunk)

    return over_chunks(step, operands.tokens, _count(head, operands))[1]


def _total_with_gradients(head: Head, operands: HeadOperands, wanted: Any) -> tuple[Array, Any]:
    """A total has one cotangent, so its gradients can be formed while the logits are at hand."""

    def step(tokens: Tokens) -> tuple[Tokens, tuple[Array, Vocabulary]]:
        chunk = operands._replace(tokens=tokens)
        total, gradients = _chunk_vjp(head, functools.partial(_total, head), chunk, wanted)
        of_tokens, of_vocabulary = gradients(jnp.ones_like(total))
        return of_tokens, (total, of_vocabulary)

    of_tokens, (total, of_vocabulary) = over_chunks(step, operands.tokens, _count(head, operands))
    return total, (of_tokens, of_vocabulary)


def _total_backward(_: Head, step: Backward[HeadOperands, Array]) -> HeadOperands:
    scaled = jax.tree.map(lambda gradient: step.cotangents * gradient, step.saved)
    return _for_kept_tokens(scaled, step.operands)


# The local statistics of each token: four matrix products for value and gradient.
projected_statistics = differentiable(_statistics_forward, _statistics_backward)
# The sum of the weighted losses, when this device has all the classes: three products.
projected_total = differentiable(_total_forward, _total_backward, _total_with_gradients)
