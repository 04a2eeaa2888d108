"""One right answer: a softmax classifier on scikit-learn's iris and digits, in flax.linen.

It trains data-parallel under `pmap`, finds its hardest example from per-example gradients under
`vmap`, and runs jaxact's kernels on its logits.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets, model_selection
from tqdm import trange

import jaxact


class Classifier(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        return nn.Dense(self.classes)(nn.gelu(nn.Dense(128)(features)))


def example_losses(
    model: Classifier, params: dict, features: jax.Array, labels: jax.Array
) -> jax.Array:
    log_probs = jaxact.log_softmax(model.apply(params, features))
    return -jnp.take_along_axis(log_probs, labels[..., None], -1)[..., 0]


def train(model: Classifier, features: np.ndarray, labels: np.ndarray, steps: int = 600) -> dict:
    optimiser = optax.adamw(optax.cosine_decay_schedule(1e-2, steps), weight_decay=0.1)

    def mean_loss(params: dict, *batch: jax.Array) -> jax.Array:
        return example_losses(model, params, *batch).mean()

    @functools.partial(jax.pmap, axis_name="devices")
    def step(params: dict, state: optax.OptState, *batch: jax.Array) -> tuple:
        gradients = jax.grad(mean_loss)(params, *batch)
        updates, state = optimiser.update(jax.lax.pmean(gradients, "devices"), state, params)
        return optax.apply_updates(params, updates), state

    devices, random = jax.local_device_count(), np.random.default_rng(0)
    rows = 128  # on each device
    params = model.init(jax.random.key(0), features[:1])
    params, state = jax.tree.map(
        lambda a: np.stack([a] * devices), (params, optimiser.init(params))
    )
    shard = (
        jax.tree.map(lambda a: a[0], params),
        features[np.zeros(rows, int)],
        labels[:1].repeat(rows),
    )
    for record in jaxact.explain(jax.grad(mean_loss), *shard):
        print(f"training step: {record}")
    for _ in trange(steps, desc=f"training on {devices} device(s)"):
        batch = random.integers(len(labels), size=(devices, rows))
        params, state = jax.block_until_ready(step(params, state, features[batch], labels[batch]))
    return jax.tree.map(lambda replicas: np.asarray(replicas)[0], params)


def gradient_norms(
    model: Classifier, params: dict, features: np.ndarray, labels: np.ndarray
) -> jax.Array:
    gradient = functools.partial(jax.grad(example_losses, argnums=1), model, params)
    return jax.jit(jax.vmap(lambda x, y: optax.tree.norm(gradient(x, y))))(features, labels)


def run(name: str) -> tuple[float, jax.Array]:
    """The held-out accuracy and logits."""
    features, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    features = (features / features.max()).astype("float32")
    x, test_x, y, test_y = model_selection.train_test_split(
        features, labels, random_state=0, stratify=labels
    )
    model = Classifier(classes=int(labels.max()) + 1)
    params = train(model, x, y)
    logits = model.apply(params, test_x)
    accuracy = float(np.mean(np.argmax(logits, -1) == test_y))
    hardest = int(gradient_norms(model, params, test_x, test_y).argmax())
    confidence = jaxact.softmax(logits[hardest])[test_y[hardest]]
    print(f"{name}: held-out accuracy {accuracy:.1%}")
    print(
        f"{name}: example {hardest} has the largest gradient; its true class gets {confidence:.2f}"
    )
    return accuracy, logits


def compare_kernels(logits: jax.Array) -> dict[str, float]:
    """Each kernel route's largest relative difference from XLA, over the three row functions."""
    differences = {}
    for route in (
        ["llvm", "interpret_gpu", "interpret_tpu"] if jax.default_backend() == "cpu" else ["pallas"]
    ):
        with jaxact.use_implementation(route):
            (record,) = jaxact.explain(jaxact.softmax, logits)
        if record.route == "xla":
            print(f"{route}: skipped, because {record.reason}")
            continue
        differences[route] = max(
            float(
                jnp.abs(
                    f(logits, -1, implementation=route) / f(logits, -1, implementation="xla") - 1
                ).max()
            )
            for f in (jaxact.softmax, jaxact.log_softmax, jaxact.logsumexp)
        )
        print(f"{record.route}: agrees with XLA on these logits to {differences[route]:.1e}")
    return differences


if __name__ == "__main__":
    run("iris")
    compare_kernels(run("digits")[1][:64])
