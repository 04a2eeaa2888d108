"""Fine-tunes distilgpt2 in bfloat16 through the fused linear loss, beside the optax version.

The model (350 MB) comes from huggingface.co. The text is the language reference that ships with
Python.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import jaxact
from gpt2 import GPT2, from_checkpoint

Head = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def fused_head(hidden: jax.Array, embedding: jax.Array, labels: jax.Array) -> jax.Array:
    return jaxact.linear_softmax_cross_entropy(hidden, embedding.T, labels, reduction="mean")


def optax_head(hidden: jax.Array, embedding: jax.Array, labels: jax.Array) -> jax.Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(hidden @ embedding.T, labels)
    return losses.mean(dtype=jnp.float32)


@jax.jit
def metrics(hidden: jax.Array, embedding: jax.Array, labels: jax.Array) -> dict[str, jax.Array]:
    """What a run logs. In a training step, `jax.grad(..., has_aux=True)` returns it as well."""
    _, aux = jaxact.linear_softmax_cross_entropy(
        hidden, embedding.T, labels, reduction="mean", return_aux=True
    )
    per_token = {"accuracy": aux.prediction == labels, "z-loss": 1e-4 * aux.logsumexp**2}
    return {name: jnp.average(each, weights=aux.weight) for name, each in per_token.items()}


def head_inputs(
    model: GPT2, params: dict, batch: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    return (
        model.apply({"params": params}, batch[:, :-1]),
        params["wte"].astype(model.dtype),
        batch[:, 1:],
    )


@functools.partial(jax.jit, static_argnums=0)
def errors(
    head: Head, hidden: jax.Array, embedding: jax.Array, labels: jax.Array
) -> list[jax.Array]:
    """The relative errors of the loss and of its gradient in `hidden`, against float32."""
    with jax.default_matmul_precision("float32"):
        exact = jax.value_and_grad(optax_head)(
            hidden.astype("float32"), embedding.astype("float32"), labels
        )
    found = jax.value_and_grad(head)(hidden, embedding, labels)
    return [
        jnp.linalg.norm((a - b).ravel()) / jnp.linalg.norm(b.ravel())
        for a, b in zip(found, exact, strict=True)
    ]


def fine_tune(model: GPT2, params: dict, head: Head, batches: np.ndarray) -> dict[str, float]:
    """Trains on all the batches but the first, which is held out."""
    optimiser = optax.adam(5e-5)

    def loss(params: dict, batch: jax.Array) -> jax.Array:
        return head(*head_inputs(model, params, batch))

    def step(params: dict, state: optax.OptState, batch: jax.Array) -> tuple:
        updates, state = optimiser.update(jax.grad(loss)(params, batch), state)
        return optax.apply_updates(params, updates), state

    evaluate, state, seconds = jax.jit(loss), optimiser.init(params), []
    before = evaluate(params, batches[0])
    inputs_of = jax.jit(head_inputs, static_argnums=0)
    loss_error, gradient_error = errors(head, *inputs_of(model, params, batches[0]))
    compiled = jax.jit(step).lower(params, state, batches[0]).compile()
    for batch in tqdm(batches[1:], head.__name__):
        start = time.perf_counter()
        params, state = jax.block_until_ready(compiled(params, state, batch))
        seconds.append(time.perf_counter() - start)
    logged = metrics(*inputs_of(model, params, batches[0]))
    return {f"held-out {name} after": float(value) for name, value in logged.items()} | {
        "held-out loss before": float(before),
        "held-out loss after": float(evaluate(params, batches[0])),
        "loss error": float(loss_error),
        "gradient error": float(gradient_error),
        "seconds per step": statistics.median(seconds),
        "temporary MiB": compiled.memory_analysis().temp_size_in_bytes / 2**20,
    }


def download(name: str = "distilbert/distilgpt2") -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The checkpoint's tensors, and the text as its tokens."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).compile()
    text = " ".join(" ".join(topics.values()).split())
    return load_file(hf_hub_download(name, "model.safetensors")), np.array(
        tokenizer.encode(text).ids
    )


def sequences_of(tokens: np.ndarray) -> np.ndarray:
    """Shuffled sequences of 128 tokens, each with the one that follows."""
    return np.random.default_rng(0).permutation(tokens[: len(tokens) // 129 * 129].reshape(-1, 129))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument(
        "--batch", type=int, default=24, help="sequences of 128 tokens in each step"
    )
    arguments = parser.parse_args()
    model, (tensors, tokens) = GPT2(), download()
    held_out, rest = np.split(sequences_of(tokens), [arguments.batch])
    batches = np.concatenate([held_out[None], np.resize(rest, (arguments.steps, *held_out.shape))])
    params = from_checkpoint(model, tensors)
    ours, theirs = (fine_tune(model, params, head, batches) for head in (fused_head, optax_head))
    print(f"{jax.devices()[0].device_kind:24}{'jaxact':>10}{'optax':>10}")
    for name in ours:
        print(f"{name:24}{ours[name]:10.4g}{theirs[name]:10.4g}")


if __name__ == "__main__":
    main()
