"""Time and temporary memory of the language-model head, for value and gradient."""

import argparse
import functools
import importlib.util
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import optax
from jax import Array
from tqdm.auto import tqdm

import jaxact
from jaxact_benchmarks import comparison, offline_gpu, report, routes
from jaxact_benchmarks.comparison import Comparison


class Inputs(NamedTuple):
    hidden: Array
    weights: Array
    labels: Array
    teacher: tuple[Array, Array] | None


Loss = Callable[[Inputs], Array]


def _both_reductions(fused: Callable[..., Array]) -> dict[str, Loss]:
    def loss(reduction: str, inputs: Inputs) -> Array:
        return fused(inputs, reduction=reduction).mean()

    return {f'jaxact, "{each}"': functools.partial(loss, each) for each in ("mean", "none")}


def _cross_entropies() -> dict[str, Loss]:
    def plain(i: Inputs) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(
            i.hidden @ i.weights, i.labels
        ).mean()

    def fused(i: Inputs, **keywords: Any) -> Array:
        return jaxact.linear_softmax_cross_entropy(i.hidden, i.weights, i.labels, **keywords)

    losses: dict[str, Loss] = {"optax": plain} | _both_reductions(fused)
    losses["jaxact, (1024, 1024)"] = functools.partial(
        fused, reduction="mean", chunk_size=(1024, 1024)
    )
    if importlib.util.find_spec("tokamax"):
        import tokamax

        losses["tokamax, chunked"] = lambda i: tokamax.linear_softmax_cross_entropy_loss(
            i.hidden, i.labels, i.weights, reduction="mean", implementation="chunked_xla"
        )
    return losses


def _distillations() -> dict[str, Loss]:
    def plain(i: Any) -> Array:
        log_p, log_q = (jax.nn.log_softmax(h @ w) for h, w in (i[:2], i.teacher))
        return optax.losses.kl_divergence_with_log_targets(log_p, log_q).mean()

    def fused(i: Any, **keywords: Any) -> Array:
        return jaxact.linear_softmax_kl_divergence(i.hidden, i.weights, *i.teacher, **keywords)

    return {"optax": plain} | _both_reductions(fused)


def _sigmoid_losses() -> dict[str, Loss]:
    def plain(i: Inputs) -> Array:
        labels = jax.nn.one_hot(i.labels, i.weights.shape[1], dtype=i.hidden.dtype)
        return optax.sigmoid_binary_cross_entropy(i.hidden @ i.weights - 10, labels).sum(1).mean()

    def fused(i: Inputs, **keywords: Any) -> Array:
        return jaxact.linear_sigmoid_binary_cross_entropy(
            i.hidden, i.weights, i.labels[:, None], bias=-10.0, **keywords
        )

    return {"optax": plain} | _both_reductions(fused)


LOSSES = {"cross-entropy": _cross_entropies, "kl": _distillations, "sigmoid": _sigmoid_losses}


def _step(loss: Loss) -> Callable[[Inputs], Any]:
    def of_trained(trained: tuple[Array, Array], inputs: Inputs) -> Array:
        return loss(inputs._replace(hidden=trained[0], weights=trained[1]))

    return lambda inputs: jax.value_and_grad(of_trained)((inputs.hidden, inputs.weights), inputs)


def _inputs(tokens: int, features: int, classes: int, dtype: str, with_teacher: bool) -> Inputs:
    def projection(seed: int) -> tuple[Array, Array]:
        keys = jax.random.split(jax.random.key(seed))
        weights = jax.random.normal(keys[1], (features, classes), dtype) / features**0.5
        return jax.random.normal(keys[0], (tokens, features), dtype), weights

    labels = jax.random.randint(jax.random.key(2), (tokens,), 0, classes)
    return Inputs(*projection(0), labels, projection(1) if with_teacher else None)


def _tolerance(dtype: str, with_teacher: bool) -> float:
    """There is room for TF32 products, or for optax's bfloat16 ones."""
    if dtype == "float32":
        return 2e-3
    # optax's divergence subtracts bfloat16 log-probabilities, which costs 2% on wide rows.
    return 0.1 if with_teacher else 3e-2


def as_comparison(loss: str, tokens: int, features: int, classes: int, dtype: str) -> Comparison:
    """jaxact's mean on each route and its unreduced loss, with optax as the peer."""
    steps = {name: _step(each) for name, each in LOSSES[loss]().items()}
    inputs = jax.jit(functools.partial(_inputs, tokens, features, classes, dtype, loss == "kl"))
    chosen = routes.with_alternatives(steps['jaxact, "mean"'], inputs.eval_shape())
    chosen |= {"unreduced": steps['jaxact, "none"'], "peer": steps["optax"]}
    return Comparison(inputs, chosen, _tolerance(dtype, loss == "kl"))


def _temporary_mib(loss: Loss, sizes: tuple[Any, ...], for_h100: bool) -> float:
    inputs = jax.eval_shape(functools.partial(_inputs, *sizes))
    # The head sizes its tiles for the default back end.
    with mock.patch(
        "jax.default_backend", return_value="gpu" if for_h100 else jax.default_backend()
    ):
        lowered = jax.jit(_step(loss)).lower(offline_gpu.placed(inputs) if for_h100 else inputs)
    compiled: Any = lowered.compile()
    return compiled.memory_analysis().temp_size_in_bytes / 2**20


def _seconds(losses: dict[str, Loss], sizes: tuple[Any, ...], tolerance: float) -> dict[str, float]:
    steps = {"peer" if name == "optax" else name: _step(loss) for name, loss in losses.items()}
    inputs = jax.jit(functools.partial(_inputs, *sizes))
    prepared = comparison.prepare(Comparison(inputs, steps, tolerance))
    record = comparison.measure(prepared, 0.0)
    if "error" in record:
        raise SystemExit(record["error"])
    return {name: record[step] / 1e3 for name, step in zip(losses, steps, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m jaxact_benchmarks.head", description=__doc__)
    parser.add_argument("--loss", choices=LOSSES, default="cross-entropy")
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
        LOSSES[arguments.loss](),
        (arguments.features, arguments.classes, arguments.dtype, arguments.loss == "kl"),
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
        tolerance = _tolerance(arguments.dtype, arguments.loss == "kl")
        seconds = _seconds(losses, (arguments.tokens, *rest), tolerance)
        has_torch = importlib.util.find_spec("torch") and jax.default_backend() != "tpu"
        if has_torch and arguments.loss == "cross-entropy":
            from jaxact_benchmarks import pytorch

            seconds["PyTorch"] = pytorch.head_seconds(*_inputs(arguments.tokens, *rest)[:3])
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
