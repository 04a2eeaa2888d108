"""Whole programs, with the casts, scales, masks and products that users put around a call."""

import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array
from tqdm.auto import tqdm

import jaxact
from jaxact_benchmarks import report
from jaxact_benchmarks.harness import relative_error
from jaxact_benchmarks.timing import time_programs

PEERS = types.SimpleNamespace(
    softmax=jax.nn.softmax,
    softmax_cross_entropy_with_integer_labels=optax.softmax_cross_entropy_with_integer_labels,
)


class Program(NamedTuple):
    run: Callable[..., Any]  # takes the library, and then the arguments
    arguments: Callable[[], tuple[Any, ...]]


def _normal(seed: int, *shape: int, dtype: str = "float32") -> Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def _labels(classes: int, *shape: int) -> Array:
    return jax.random.randint(jax.random.key(9), shape, 0, classes)


def classifier(batch: int, classes: int) -> Program:
    model = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(classes)])

    def step(library: Any, params: Any, features: Array, labels: Array) -> Any:
        def loss(params: Any) -> Array:
            logits = model.apply(params, features)
            return library.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        return jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params))

    def arguments() -> tuple[Any, ...]:
        features = _normal(0, batch, 64)
        return model.init(jax.random.key(1), features), features, _labels(classes, batch)

    return Program(step, arguments)


def attention(heads: int, length: int) -> Program:
    def step(library: Any, *qkv: Array) -> Any:
        def attend(query: Array, key: Array, value: Array) -> Array:
            scores = jnp.einsum("hqd,hkd->hqk", query, key) * 0.125
            return library.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -1e30)) @ value

        output, pullback = jax.vjp(attend, *qkv)
        return pullback(output)

    return Program(step, lambda: tuple(_normal(seed, heads, length, 64) for seed in range(3)))


def segmentation(classes: int, side: int) -> Program:
    def step(library: Any, weights: Array, features: Array, labels: Array) -> Any:
        def loss(weights: Array) -> Array:
            logits = jnp.einsum("cf,nfhw->nchw", weights, features)
            return library.softmax_cross_entropy_with_integer_labels(logits, labels, 1).mean()

        return jax.value_and_grad(loss)(weights)

    return Program(
        step,
        lambda: (
            _normal(0, classes, 16),
            _normal(1, 8, 16, side, side),
            _labels(classes, 8, side, side),
        ),
    )


def sampling(batch: int, classes: int) -> Program:
    def step(library: Any, logits: Array, temperature: Array) -> Array:
        """Min-p filtering, which leaves the weights to draw from."""
        probabilities = library.softmax(logits.astype(jnp.float32) / temperature)
        return jnp.maximum(probabilities - 0.05 * probabilities.max(-1, keepdims=True), 0.0)

    return Program(step, lambda: (_normal(0, batch, classes, dtype="bfloat16"), jnp.float32(0.7)))


PROGRAMS = {
    "Flax classifier step, 128 x 10": classifier(128, 10),
    "Flax classifier step, 2048 x 1000": classifier(2048, 1000),
    "attention with gradients, 64 x 128 keys": attention(64, 128),
    "attention with gradients, 8 x 1024 keys": attention(8, 1024),
    "segmentation step, 21 classes on axis 1": segmentation(21, 160),
    "sampling, 1 x 50257": sampling(1, 50257),
    "sampling, 32 x 131072": sampling(32, 131072),
}


def measure(program: Program, seconds: float) -> report.Record:
    """Milliseconds with jaxact and with its peers, once their results agree."""
    arguments = program.arguments()
    steps = {
        name: jax.jit(lambda arguments, library=library: program.run(library, *arguments))
        for name, library in [("jaxact", jaxact), ("peer", PEERS)]
    }
    if not (error := relative_error(*(step(arguments) for step in steps.values()))) < 1e-3:
        raise ValueError(f"wrong result: relative error {error:.1e}")
    times = time_programs(steps, arguments, seconds)
    return {name: 1e3 * each for name, each in times.items()} | {
        "speed-up": times["peer"] / times["jaxact"]
    }


def run() -> Iterator[report.Record]:
    for name, program in tqdm(PROGRAMS.items(), "whole programs"):
        yield {"program": name} | measure(program, seconds=1.0)


def main() -> None:
    title = f"\nWhole programs, in milliseconds on {report.device_name()}"
    print(title, report.table(list(run())), sep="\n")


if __name__ == "__main__":
    main()
