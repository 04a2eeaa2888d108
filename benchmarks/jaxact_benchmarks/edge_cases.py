"""Values and gradients on awkward rows, element by element against float64 on the host."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxact_benchmarks import report, roughness
from jaxact_benchmarks.cases import Case, Inputs
from jaxact_benchmarks.compiling import compile_soon
from jaxact_benchmarks.functions import FUNCTIONS
from jaxact_benchmarks.routes import Step
from jaxact_benchmarks.row_truth import BY_ROWS, Truth
from jaxact_benchmarks.truth import ELEMENTWISE, Values

# Every case has one row of each kind. Those about masks are ordinary in a case without one.
ROWS = (
    "ordinary",
    "NaN",
    "confident",
    "+inf",
    "common offset",
    "leading -inf",
    "all equal",
    "label -1",
    "label -100",
    "NaN under the mask",
    "all masked",
    "label on a masked class",
    "maximum last",
)
# Rounding `x - max` costs up to half its size in ULP, and a long sum costs some more.
_ROUNDING_ULP = 128


def cases() -> list[Case]:
    """Odd widths, from less than a vector to more than a chip holds. The likeliest come first."""
    layouts = [
        (50257, "float32", True),
        (1001, "float16", True),
        (131075, "bfloat16", False),
        (7, "float32", False),
    ]
    chosen = [
        Case(function, (len(ROWS), width), dtype, "backward", masked=masked)
        for width, dtype, masked in layouts
        for function in BY_ROWS
    ]
    elementwise = ("sigmoid", "log_sigmoid", "softplus")
    return chosen + [Case(name, (len(ROWS), 1001), "float32", "backward") for name in elementwise]


def inputs(case: Case) -> Inputs:
    """NumPy arrays, rounded to the case's dtype."""
    function, random, row = FUNCTIONS[case.function], np.random.default_rng(0), ROWS.index
    width = case.shape[-1]
    x, target, cotangent = random.normal(size=(3, *case.shape))
    x *= 3
    labels = random.integers(width // 2, width, len(ROWS), np.int32)
    x[row("NaN"), -1] = np.nan
    x[row("+inf"), 0] = np.inf
    x[row("confident"), labels[row("confident")]] = x[row("confident")].max() + 20
    x[row("common offset")] += 1000
    x[row("leading -inf"), : width // 2] = -np.inf
    x[row("all equal")] = -1000
    x[row("maximum last"), -1] = x[row("maximum last")].max() + 2
    labels[[row("label -1"), row("label -100")]] = -1, -100

    where = np.ones(case.shape, bool)
    if case.masked:
        where[row("NaN under the mask"), : width // 2 : 2] = False
        where[row("all masked")] = False
        where[row("label on a masked class"), labels[row("label on a masked class")]] = False
    # A weight on a -inf logit would make the whole row's loss infinite.
    target[x == -np.inf] = -np.inf
    cotangent[x == -np.inf] = 0
    x[~where] = np.nan
    dtype = jnp.dtype(case.dtype)
    seconds: dict[str | None, Any] = {
        "labels": labels,
        "probabilities": (np.exp(target) / width).astype(dtype),
        "logits": target.astype(dtype),
    }
    arrays: list[Any] = [
        x.astype(dtype),
        seconds.get(function.second),
        where if case.masked else None,
        cotangent.astype(dtype) if function.by_rows and function.per_class else None,
    ]
    return Inputs(*arrays)


@np.errstate(all="ignore")
def truth(case: Case, given: Inputs) -> tuple[Truth, ...]:
    """The value and the gradient."""
    wide = jax.tree.map(lambda a: a.astype(np.float64) if a.dtype == case.dtype else a, given)
    if case.function in ELEMENTWISE:
        return tuple(Truth(each, abs(each)) for each in ELEMENTWISE[case.function](wide.x))
    x = np.where(wide.where, wide.x, -np.inf) if case.masked else wide.x
    value, gradient = BY_ROWS[case.function](x, wide.second, wide.cotangent)
    return value, gradient


def tolerance(dtype: Any, chip: roughness.Roughness) -> float:
    """The relative error allowed in a result of this dtype."""
    # A gradient of softmax multiplies two probabilities, each a quotient of exponentials.
    in_float32 = _ROUNDING_ULP + 2 * (2 * chip.exp + chip.reciprocal)
    return in_float32 * roughness.ULP + 2 * float(jnp.finfo(dtype).eps)


@np.errstate(all="ignore")
def _shares_of_tolerance(found: Values, true: Truth) -> Values:
    """Each row's worst error, over the error allowed. NaN and infinities must be matched."""
    # A chip may flush subnormal numbers to zero.
    least = 2 * float(jnp.finfo(found.dtype).tiny)
    allowed = tolerance(found.dtype, roughness.here()) * true.size + least
    found = found.astype(np.float64)
    shares = np.nan_to_num(abs(found - true.value) / allowed, nan=np.inf, posinf=np.inf)
    same = (found == true.value) | np.isnan(found) & np.isnan(true.value)
    return np.where(same, 0, shares).reshape(len(ROWS), -1).max(-1)


def check(case: Case, steps: Mapping[str, Step]) -> report.Record:
    """Each step's worst error as a share of the tolerance, and an "error" naming any rows over."""
    given = inputs(case)
    expected = truth(case, given)
    record: report.Record = {}
    errors = []
    for name, compiled in {n: compile_soon(step, given) for n, step in steps.items()}.items():
        try:
            found = jax.device_get(compiled.result()(given))
        except Exception as error:
            errors.append(f"{name}: {report.describe(error)}")
            continue
        shares = np.stack(list(map(_shares_of_tolerance, found, expected)))
        record[name] = float(shares.max())
        for part, by_row in zip(("value", "gradient"), shares, strict=True):
            if wrong := [kind for kind, share in zip(ROWS, by_row, strict=True) if share > 1]:
                errors.append(f"{name}: wrong {part} in the rows {wrong}")
    return record | ({"error": "; ".join(errors)} if errors else {})
