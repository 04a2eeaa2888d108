"""The worst error of values and gradients against float64, for jaxact and for its peers."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from jaxact_benchmarks import report
from jaxact_benchmarks.cases import Case, Inputs
from jaxact_benchmarks.functions import FUNCTIONS
from jaxact_benchmarks.truth import ELEMENTWISE, Values, ulp_error

_SHAPE = (2048, 100)
_ROW_FUNCTIONS = (
    "softmax",
    "log_softmax",
    "logsumexp",
    "integer cross-entropy",
    "dense cross-entropy",
    "entropy",
)


def _inputs(name: str, dtype: str) -> Inputs:
    """Elementwise logits span ±30. In rows, the leader is up to 22 ahead, and half end at 0."""
    function, random = FUNCTIONS[name], np.random.default_rng(0)
    first = np.broadcast_to(np.arange(_SHAPE[1]) == 0, _SHAPE)
    if function.by_rows:
        x = random.normal(size=_SHAPE) + first * random.uniform(0, 22, (_SHAPE[0], 1))
        x[::2] -= x[::2].max(-1, keepdims=True)
    else:
        low, high = (0.004, 0.996) if function.domain == "fractions" else (-30, 30)
        x = random.uniform(low, high, _SHAPE)
    second = {
        "labels": jnp.zeros(_SHAPE[0], jnp.int32),
        "probabilities": jnp.asarray(
            first if function.by_rows else random.integers(2, size=_SHAPE), dtype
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
    with jax.enable_x64(True):
        return jax.device_get(case.program(FUNCTIONS[case.function].peer)(wide))


def _rows() -> Iterator[report.Record]:
    for name in tqdm([*ELEMENTWISE, "binary cross-entropy", *_ROW_FUNCTIONS]):
        row: report.Record = {"function": name}
        for dtype in ("float32", "bfloat16"):
            case, inputs = Case(name, _SHAPE, dtype, "backward"), _inputs(name, dtype)
            true = _truth(case, inputs)
            both = [
                jax.jit(case.program(f))(inputs)
                for f in (FUNCTIONS[name].ours, FUNCTIONS[name].peer)
            ]
            for index, part in enumerate(("value", "gradient")):
                errors = [_worst(found[index].astype(dtype), true[index]) for found in both]
                row[f"{dtype} {part}"] = " / ".join(
                    f"{e:.1f}" if e < 100 else f"{e:.0e}".replace("e+0", "e") for e in errors
                )
        yield row


def _worst(found: jax.Array, true: Values) -> float:
    return float(ulp_error(found, true).max())


if __name__ == "__main__":
    print(
        f"Worst error in ULP, jaxact / peer, on {report.device_name()}",
        report.table(list(_rows())),
        sep="\n",
    )
