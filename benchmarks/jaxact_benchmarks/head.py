"""Time and temporary memory of the language-model head, for value and gradient."""

import argparse
import functools
import importlib.util
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax import Array
from tqdm.auto import tqdm

import jaxact
from jaxact_benchmarks import offline_gpu, report
from jaxact_benchmarks.harness import relative_error
from jaxact_benchmarks.timing import time_programs

Loss = Callable[[Array, Array, Array], Array]


def _losses() -> dict[str, Loss]:
    def fused(hidden: Array, weights: Array, labels: Array, reduction: Any) -> Array:
        total = jaxact.linear_softmax_cross_entropy(hidden, weights, labels, reduction=reduction)
        return total.mean()

    losses: dict[str, Loss] = {
        "optax": lambda h, w, y: optax.softmax_cross_entropy_with_integer_labels(h @ w, y).mean(),
        'jaxact, "mean"': functools.partial(fused, reduction="mean"),
        'jaxact, "none"': functools.partial(fused, reduction="none"),
    }
    if importlib.util.find_spec("tokamax"):
        import tokamax

        losses["tokamax, chunked"] = lambda h, w, y: tokamax.linear_softmax_cross_entropy_loss(
            h, y, w, reduction="mean", implementation="chunked_xla"
        )
    return losses


def _step(loss: Loss) -> Callable[[Any], Any]:
    return lambda inputs: jax.value_and_grad(loss, (0, 1))(*inputs)


def _inputs(tokens: int, features: int, classes: int, dtype: str) -> tuple[Array, Array, Array]:
    keys = jax.random.split(jax.random.key(0), 3)
    weights = jax.random.normal(keys[1], (features, classes), dtype) / features**0.5
    return (
        jax.random.normal(keys[0], (tokens, features), dtype),
        weights,
        jax.random.randint(keys[2], (tokens,), 0, classes),
    )


def _temporary_mib(loss: Loss, sizes: tuple[int, int, int, str], for_h100: bool) -> float:
    inputs = jax.eval_shape(functools.partial(_inputs, *sizes))
    compiled: Any = (
        jax.jit(_step(loss)).lower(offline_gpu.placed(inputs) if for_h100 else inputs).compile()
    )
    return compiled.memory_analysis().temp_size_in_bytes / 2**20


def _seconds(losses: dict[str, Loss], inputs: tuple[Array, Array, Array]) -> dict[str, float]:
    steps = {name: jax.jit(_step(loss)) for name, loss in losses.items()}
    expected = steps["optax"](inputs)
    tolerance = 2e-3 if inputs[0].dtype == "float32" else 3e-2  # room for TF32, or optax's bfloat16
    for name, step in tqdm(steps.items(), "checking"):
        if not (error := relative_error(step(inputs), expected)) < tolerance:
            raise SystemExit(f"{name} differs from optax by {error:.1e}")
    seconds = time_programs(steps, inputs, 0.0, warm=True)
    if importlib.util.find_spec("torch") and jax.default_backend() != "tpu":
        from jaxact_benchmarks import pytorch

        seconds["PyTorch"] = pytorch.head_seconds(*inputs)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser("python -m jaxact_benchmarks.head", description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--features", type=int, default=1024)
    parser.add_argument("--classes", type=int, default=131072)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument(
        "--memory", choices=["here", "h100"], help="only compile, for ten times the tokens too"
    )
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("results"))
    arguments = parser.parse_args()
    losses, rest, for_h100 = (
        _losses(),
        (arguments.features, arguments.classes, arguments.dtype),
        arguments.memory == "h100",
    )
    rows: dict[str, report.Record] = {
        name: {
            f"MiB at {tokens} tokens": _temporary_mib(loss, (tokens, *rest), for_h100)
            for tokens in (arguments.tokens, 10 * arguments.tokens)[: 2 if arguments.memory else 1]
        }
        for name, loss in tqdm(losses.items(), "compiling")
    }
    if not arguments.memory:
        seconds = _seconds(losses, _inputs(arguments.tokens, *rest))
        for name, elapsed in seconds.items():
            rows.setdefault(name, {}).update(
                {"seconds": elapsed, "over optax": elapsed / seconds["optax"]}
            )
    records = [{"loss": name} | row for name, row in rows.items()]
    print(
        "Compiled for an H100" if for_h100 else report.device_name(),
        report.table(records),
        sep="\n",
    )
    report.save(arguments.output / "head.json", records)


if __name__ == "__main__":
    main()
