"""The routes beside the default that a program can take on this chip."""

from collections.abc import Callable
from typing import Any

import jax

import jaxact

Step = Callable[[Any], Any]


def under(setting: jaxact.Implementation, step: Step) -> Step:
    def run(arguments: Any) -> Any:
        with jaxact.use_implementation(setting):
            return step(arguments)

    return run


def kernel_obstacle() -> str | None:
    """Why this chip can run no Pallas kernel, if that is so."""
    logits = jax.ShapeDtypeStruct((8, 1024), "float32")
    (softmax,) = jaxact.explain(under("pallas", jaxact.softmax), logits)
    return softmax.reason if softmax.route == "xla" else None


def with_alternatives(
    step: Step, types: Any, kernels: jaxact.Implementation = "pallas"
) -> dict[str, Step]:
    """The default route as "jaxact", and each setting that changes the use of Pallas kernels.

    So a chip without kernels, or a function without one, gets the default alone.
    """

    def kernels_in(step: Step) -> list[str]:
        routes = (each.route for each in jaxact.explain(step, types))
        return [route for route in routes if route not in ("xla", "llvm")]

    steps = {"jaxact": step}
    if possible := kernels_in(under(kernels, step)):
        by_default = kernels_in(step)
        if possible != by_default:
            steps[kernels] = under(kernels, step)
        if by_default:
            steps["xla"] = under("xla", step)
    return steps
