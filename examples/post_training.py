"""Distils gpt2 into distilgpt2, and takes preference (DPO) steps, beside the plain versions.

The models (900 MB) come from huggingface.co. The text is that of `language_model.py`. A sequence of
it is preferred to the same sequence with its second half reversed.
"""

import argparse
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxact
from gpt2 import GPT2, from_checkpoint
from language_model import download, head_inputs, sequences_of


class Network(NamedTuple):
    model: GPT2
    params: dict

    def head_inputs(self, batch: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        hidden, embedding, labels = head_inputs(self.model, self.params, batch)
        return hidden, embedding.T, labels


def distillation_loss(
    fused: bool, student: Network, teacher: Network, batch: jax.Array
) -> jax.Array:
    (hidden, weights, _), (*target, _) = student.head_inputs(batch), teacher.head_inputs(batch)
    if fused:
        return jaxact.linear_softmax_kl_divergence(hidden, weights, *target, reduction="mean")
    log_p, log_q = (
        jax.nn.log_softmax(logits.astype(jnp.float32))
        for logits in (hidden @ weights, target[0] @ target[1])
    )
    return optax.losses.kl_divergence_with_log_targets(log_p, log_q).mean()


def preference_loss(
    fused: bool, policy: Network, reference: Network, batch: jax.Array
) -> jax.Array:
    half = batch.shape[1] // 2
    pairs = jnp.concatenate([batch, batch.at[:, half:].set(batch[:, half:][:, ::-1])])

    def surprise(network: Network) -> jax.Array:
        hidden, weights, labels = network.head_inputs(pairs)
        if fused:
            return jaxact.linear_softmax_cross_entropy(hidden, weights, labels).sum(1)
        logits = (hidden @ weights).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).sum(1)

    preferred, rejected = jnp.split(surprise(reference) - surprise(policy), 2)
    return -jaxact.log_sigmoid(0.1 * (preferred - rejected)).mean()


def train(
    loss: Callable, trained: Network, frozen: Network, batch: np.ndarray, steps: int
) -> dict[str, float]:
    """Takes steps on one batch."""
    optimiser = optax.adam(1e-5)

    def step(params: dict, state: optax.OptState, frozen_params: dict) -> tuple:
        def of_params(params: dict) -> jax.Array:
            networks = trained._replace(params=params), frozen._replace(params=frozen_params)
            return loss(*networks, jnp.asarray(batch))

        value, gradients = jax.value_and_grad(of_params)(params)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    params, state, values = trained.params, optimiser.init(trained.params), []
    compiled = jax.jit(step).lower(params, state, frozen.params).compile()
    for _ in range(steps):
        params, state, value = compiled(params, state, frozen.params)
        values.append(float(value))
    temporary = compiled.memory_analysis().temp_size_in_bytes / 2**20
    return {"first loss": values[0], "last loss": values[-1], "temporary MiB": temporary}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--batch", type=int, default=16, help="sequences of 128 tokens in a step")
    arguments = parser.parse_args()
    (tensors, tokens), small, large = download(), GPT2(), GPT2(layers=12)
    student = Network(small, from_checkpoint(small, tensors))
    teacher = Network(large, from_checkpoint(large, download("openai-community/gpt2")[0]))
    batch = sequences_of(tokens)[: arguments.batch]
    for title, loss, frozen, examples in [
        ("distillation", distillation_loss, teacher, batch),
        ("preference", preference_loss, student, batch[: max(1, len(batch) // 2)]),
    ]:
        ours, plain = (
            train(functools.partial(loss, fused), student, frozen, examples, arguments.steps)
            for fused in (True, False)
        )
        print(f"{title:22}{'jaxact':>10}{'plain':>10}")
        for name in ours:
            print(f"{name:22}{ours[name]:10.4g}{plain[name]:10.4g}", flush=True)


if __name__ == "__main__":
    main()
