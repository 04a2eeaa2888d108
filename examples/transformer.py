"""Trains a small transformer in flax.nnx on the bytes of Python's language reference, and samples.

It has jaxact's attention with learned sinks, the fused head, and a greedy row among the samples.
"""

import argparse
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm import trange

import jaxact

BYTES, CONTEXT, WIDTH, HEADS = 256, 64, 64, 4


class AttentionWithSinks(nnx.Module):
    """An `attention_fn` that is a module, so that its sinks are trained."""

    def __init__(self) -> None:
        self.sinks = nnx.Param(jnp.zeros(HEADS))

    def __call__(self, *arrays: jax.Array, **keywords) -> jax.Array:
        return jaxact.flax_attention(*arrays, sinks=self.sinks, **keywords)


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.attend = nnx.MultiHeadAttention(
            HEADS, WIDTH, attention_fn=AttentionWithSinks(), rngs=rngs
        )
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.mix = nnx.Sequential(
            nnx.RMSNorm(WIDTH, rngs=rngs),
            nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs),
            jaxact.silu,
            nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs),
        )

    def __call__(self, x: jax.Array, decode: bool) -> jax.Array:
        x += self.attend(self.norm(x), is_causal=not decode, decode=decode)
        return x + self.mix(x)


class Transformer(nnx.Module):
    """Returns the final hidden states. The logits are their product with `head`."""

    def __init__(self, layers: int, rngs: nnx.Rngs) -> None:
        self.words, self.places = (nnx.Embed(n, WIDTH, rngs=rngs) for n in (BYTES, CONTEXT))
        self.blocks = nnx.List([Block(rngs) for _ in range(layers)])
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.head = nnx.Param(jnp.zeros((WIDTH, BYTES)))

    def __call__(self, tokens: jax.Array, positions: jax.Array, decode: bool = False) -> jax.Array:
        x = self.words(tokens) + self.places(positions)
        for block in self.blocks:
            x = block(x, decode)
        return self.norm(x)


def loss(model: Transformer, batch: jax.Array) -> jax.Array:
    hidden = model(batch[:, :-1], jnp.arange(CONTEXT))
    return jaxact.linear_softmax_cross_entropy(hidden, model.head, batch[:, 1:], reduction="mean")


@nnx.jit
def train_step(model: Transformer, optimiser: nnx.Optimizer, batch: jax.Array) -> None:
    optimiser.update(model, nnx.grad(loss)(model, batch))


def train(model: Transformer, text: bytes, steps: int, batch_size: int = 16) -> float:
    """Trains on nine tenths of the text, and returns the loss on the rest, in nats per byte."""
    random = np.random.default_rng(0)
    seen, held_out = np.split(np.frombuffer(text, np.uint8), [len(text) * 9 // 10])

    def draw(tokens: np.ndarray, count: int) -> np.ndarray:
        starts = random.integers(len(tokens) - CONTEXT, size=(count, 1))
        return tokens[starts + np.arange(CONTEXT + 1)].astype(np.int32)

    adam = optax.adam(optax.warmup_cosine_decay_schedule(0, 4e-3, steps // 10, steps), b2=0.95)
    optimiser = nnx.Optimizer(model, adam, wrt=nnx.Param)
    for _ in trange(steps, desc="training"):
        train_step(model, optimiser, draw(seen, batch_size))
    return float(nnx.jit(loss)(model, draw(held_out, 256)))


@nnx.jit
def next_tokens(
    model: Transformer, tokens: jax.Array, position: int, temperatures: jax.Array, key: jax.Array
) -> jax.Array:
    logits = model(tokens[:, None], position, decode=True)[:, 0] @ model.head[...]
    log_probabilities = jaxact.log_softmax(logits, temperature=temperatures)
    return jax.random.categorical(jax.random.fold_in(key, position), log_probabilities)


def sample(model: Transformer, prompt: bytes, temperatures: list[float]) -> list[bytes]:
    """One continuation for each temperature, in one batch. A temperature of 0 is greedy."""
    for block in model.blocks:
        block.attend.init_cache((len(temperatures), CONTEXT, WIDTH))
    tokens, key = np.zeros((len(temperatures), CONTEXT), np.uint8), jax.random.key(0)
    tokens[:, : len(prompt)] = list(prompt)
    for position in range(CONTEXT - 1):
        drawn = next_tokens(model, tokens[:, position], position, np.float32(temperatures), key)
        if position + 1 >= len(prompt):
            tokens[:, position + 1] = drawn
    return [row.tobytes() for row in tokens]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    model, text = Transformer(2, nnx.Rngs(0)), " ".join(" ".join(topics.values()).split())
    held_out_loss = train(model, text.encode(), parser.parse_args().steps)
    print(f"held-out loss: {held_out_loss:.2f} nats per byte, from {np.log(BYTES):.2f}")
    temperatures = [0.0, 0.5, 0.8, 1.0]
    for temperature, line in zip(temperatures, sample(model, b"The ", temperatures), strict=True):
        print(f"temperature {temperature}: {line.decode(errors='replace')}")


if __name__ == "__main__":
    main()
