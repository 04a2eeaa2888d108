"""Every array that a row program can be given, declared once."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from jax import Array

# Named arrays that broadcast against each other. An option that is off has no entry. Besides its
# operands, a step of a program sees the "column" of each class and what earlier steps returned.
Tile = dict[str, Array]


class Operand(NamedTuple):
    meaning: str
    per_class: bool = False  # or else it has one value per row


OPERANDS = {
    # What defines a distribution.
    "x": Operand("the logits", per_class=True),
    "target_x": Operand("the logits of the target distribution", per_class=True),
    "where": Operand("False removes a class", per_class=True),
    "inverse_temperature": Operand("the factor on the capped logits"),
    "soft_cap": Operand("the bound to which tanh squeezes the logits"),
    "segment": Operand("the segment that the class is in, where rows are segments", per_class=True),
    # What a particular function adds.
    "gap_weights": Operand("dense labels, or class weights under smoothing", per_class=True),
    "b": Operand("the weights of logsumexp's exponentials", per_class=True),
    "sink": Operand("one more logit, whose probability is returned apart"),
    "beta": Operand("the target's share of a Jensen-Shannon mixture"),
    "floor": Operand("the least that a weighted sum's maximum may be"),
    "label": Operand("the column of the row's label, which may lie outside it"),
    "kept": Operand("False for a row that is padding or greedy, whose gradient is 0"),
    # Results of a forward pass.
    "y": Operand("the probabilities", per_class=True),
    "sink_y": Operand("the sink's probability"),
    "max": Operand("the largest capped logit, or the lowest float if there is none"),
    "uncapped_max": Operand("the largest logit before the soft cap"),
    "rest": Operand("the sum of exp(gap), less the maximum's own 1"),
    "log_total": Operand("log1p(rest)"),
    "target_max": Operand("max, of the target"),
    "target_rest": Operand("rest, of the target"),
    "target_log_total": Operand("log_total, of the target"),
    "mean_gap": Operand("the gaps' mean under the distribution"),
    "divergence": Operand("the row's KL divergence, or 0 if that is infinite"),
    "top": Operand("the sum of the terms at the maximum"),
    "below": Operand("the sum of the terms below the maximum"),
    "ties": Operand("how many classes are at the maximum"),
    # What a backward pass is linear in.
    "y_cotangent": Operand("the cotangent of a result per class", per_class=True),
    "sink_y_cotangent": Operand("the cotangent of sink_y"),
    "max_cotangent": Operand("the cotangent of max"),
    "top_cotangent": Operand("the cotangent of top"),
    "below_cotangent": Operand("the cotangent of below"),
    "divergence_cotangent": Operand("the cotangent of divergence"),
    "label_cotangent": Operand("the cotangent of the capped logit at the label"),
    "distance_cotangent": Operand("the cotangent of weighted_distance"),
    "winner_weight_cotangent": Operand("the cotangent of winner_weight"),
    "other_weight_cotangent": Operand("the cotangent of other_weight"),
    "exp_factor": Operand("the factor on exp(gap) in a gap's gradient"),
    "spread_factor": Operand("the factor on exp(gap) * (gap - mean_gap) in a gap's gradient"),
    "winner_gradient": Operand("the gradient in the winner's capped logit"),
}
CLASS_OPERANDS = frozenset(name for name, operand in OPERANDS.items() if operand.per_class)


def check_declared(names: Iterable[str]) -> None:
    """A program skips what it does not know, so a misspelt option would silently be off."""
    if unknown := sorted(set(names) - set(OPERANDS)):
        raise TypeError(f"A row program takes no operand named {', '.join(unknown)}.")


def main_operand(operands: Container[str]) -> str:
    """The name of the operand whose dtype a program works from."""
    return "x" if "x" in operands else "y"
