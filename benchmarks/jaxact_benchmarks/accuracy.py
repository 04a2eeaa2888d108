"""The worst error of values and gradients against float64, for jaxact and for its peers."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from jaxact_benchmarks import report
from jaxact_benchmarks.cases import Case, Inputs
from jaxact_benchmarks.compiling import compile_soon
from jaxact_benchmarks.functions import FUNCTIONS
from jaxact_benchmarks.routes import Step
from jaxact_benchmarks.truth import ELEMENTWISE, Values, ulp_error

SHAPE = (2048, 100)
_ROW_FUNCTIONS = (
    "softmax",
    "log_softmax",
    "logsumexp",
    "integer cross-entropy",
    "dense cross-entropy",
    "entropy",
)
MEASURED = (*ELEMENTWISE, "binary cross-entropy", *_ROW_FUNCTIONS)


def _inputs(name: str, dtype: str) -> Inputs:
    """Elementwise logits span ±30. In rows, the leader is up to 22 ahead, and half end at 0."""
    function, random = FUNCTIONS[name], np.random.default_rng(0)
    first = np.broadcast_to(np.arange(SHAPE[1]) == 0, SHAPE)
    if function.by_rows:
        x = random.normal(size=SHAPE) + first * random.uniform(0, 22, (SHAPE[0], 1))
        x[::2] -= x[::2].max(-1, keepdims=True)
    else:
        low, high = (0.004, 0.996) if function.domain == "fractions" else (-30, 30)
        x = random.uniform(low, high, SHAPE)
    second = {
        "labels": jnp.zeros(SHAPE[0], jnp.int32),
        "probabilities": jnp.asarray(
            first if function.by_rows else random.integers(2, size=SHAPE), dtype
        ),
    }.get(function.second or "")
    cotangent = jnp.asarray(first, dtype) if function.by_rows and function.per_class else None
    return Inputs(jnp.asarray(x, dtype), second, None, cotangent)


def _truth(case: Case, inputs: Inputs) -> tuple[Values, Values]:
    wide = jax.tree.map(
        lambda a: np.asarray(a, np.int32 if a.dtype == np.int32 else np.float64), inputs
    )
    if case.function in ELEMENTWISE:
        return ELEMENTWISE[case.function](wide.x)
    if case.function == "binary cross-entropy":
        sign = 1 - 2 * wide.second
        value, slope = ELEMENTWISE["softplus"](sign * wide.x)
        return value, sign * slope
    # On the host, because a TPU only emulates float64.
    with jax.enable_x64(True), jax.default_device("cpu"):
        return jax.device_get(jax.jit(case.program(FUNCTIONS[case.function].peer))(wide))


def errors(case: Case, steps: Mapping[str, Step]) -> dict[str, str]:
    """The worst errors of the value and of the gradient, with a figure for each step in turn."""
    inputs = _inputs(case.function, case.dtype)
    compiled = [compile_soon(step, inputs) for step in steps.values()]
    true, results = _truth(case, inputs), [each.result()(inputs) for each in compiled]
    return {
        part: " / ".join(_worst(found[index].astype(case.dtype), true[index]) for found in results)
        for index, part in enumerate(("value", "gradient"))
    }


def _row(name: str) -> report.Record:
    row: report.Record = {"function": name}
    for dtype in ("float32", "bfloat16"):
        case, function = Case(name, SHAPE, dtype, "backward"), FUNCTIONS[name]
        steps = {"jaxact": case.program(function.ours), "peer": case.program(function.peer)}
        row |= {f"{dtype} {part}": text for part, text in errors(case, steps).items()}
    return row


def _worst(found: jax.Array, true: Values) -> str:
    error = ulp_error(found, true).max()
    return f"{error:.1f}" if error < 100 else f"{error:.0e}".replace("e+0", "e")


if __name__ == "__main__":
    print(
        f"Worst error in ULP, jaxact / peer, on {report.device_name()}",
        report.table([_row(name) for name in tqdm(MEASURED)]),
        sep="\n",
    )
