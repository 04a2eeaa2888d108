"""The operands of a head, as flat matrices on one device. An option that is off is None.

A head has one projection, or two if it compares a model with a target.
"""

from typing import NamedTuple

from jax import Array
from jax.lax import PrecisionLike

from jaxact._dispatch.call import Call
from jaxact._rows.records import Labels, LossOptions


class Head(NamedTuple):
    """The static side of a call."""

    call: Call
    precision: PrecisionLike  # the one in effect, in JAX's canonical form: None is the default
    most_tokens: int | None  # in a tile, if the caller has said
    most_classes: int | None


class Tokens(NamedTuple):
    """The operands with a row for each token."""

    hidden: tuple[Array, ...]
    kept: Array  # False for padding, whose hidden states may hold anything
    labels: Labels | None  # in the sigmoid head, with a column for each positive
    inverse_temperature: Array | None
    soft_cap: Array | None
    beta: Array | None
    options: LossOptions
    mean_factor: Array | None  # on the loss, beside the token's weight


class Vocabulary(NamedTuple):
    """The operands with a column for each class."""

    weights: tuple[Array, ...]
    biases: tuple[Array | None, ...]
    where: Array | None
    class_weights: Array | None  # in the sigmoid head, those of the positives


class Operands(NamedTuple):
    tokens: Tokens
    vocabulary: Vocabulary
