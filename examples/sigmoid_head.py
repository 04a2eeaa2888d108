"""Several right answers: a sigmoid classifier on multi-label data with gaps, in flax.nnx.

The data is Yeast, as the `river` package ships it from the MULAN library: 2417 genes and their 14
functional classes, from Elisseeff and Weston, "A kernel method for multi-labelled
classification" (2002).
"""

import pathlib

import jax
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from river.datasets import Yeast
from sklearn.metrics import average_precision_score
from tqdm import trange

import jaxact

TRAINING_ROWS = 1500
MISSING = 0.2  # the share of training labels to hide


def load() -> tuple[np.ndarray, np.ndarray]:
    features, labels = (
        np.array([list(row.values()) for row in rows], "float32")
        for rows in zip(*Yeast(), strict=True)
    )
    return (features - features[:TRAINING_ROWS].mean(0)) / features[:TRAINING_ROWS].std(0), labels


def train(features: np.ndarray, labels: np.ndarray, steps: int = 300) -> nnx.Module:
    """NaN marks a missing label."""
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(features.shape[1], 512, rngs=rngs),
        nnx.relu,
        nnx.Dropout(0.7, rngs=rngs),
        nnx.Linear(512, labels.shape[1], rngs=rngs),
    )
    optimiser = nnx.Optimizer(model, optax.adamw(1e-3, weight_decay=0.5), wrt=nnx.Param)
    known, frequency = ~np.isnan(labels), np.nanmean(labels, 0)
    pos_weight = np.sqrt((1 - frequency) / frequency)  # rare labels count for more

    def loss(model: nnx.Module) -> jax.Array:
        losses = jaxact.sigmoid_binary_cross_entropy(
            model(features), labels, pos_weight=pos_weight, where=known
        )
        return losses.sum() / known.sum()

    @nnx.jit
    def step(model: nnx.Module, optimiser: nnx.Optimizer) -> None:
        optimiser.update(model, nnx.grad(loss)(model))

    for _ in trange(steps, desc="training"):
        step(model, optimiser)
    model.eval()
    return model


def plot(logits: jax.Array, labels: np.ndarray, path: pathlib.Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    colours = np.where(labels, "C0", "lightgrey")
    for panel, function in zip(
        figure.subplots(1, 2, sharey=True), (jaxact.sigmoid, jaxact.softmax), strict=True
    ):
        probabilities = function(logits)
        panel.bar([str(n + 1) for n in range(len(labels))], probabilities, color=colours)
        panel.set(title=f"{function.__name__}: sums to {probabilities.sum():.1f}", ylim=(0, 1))
    figure.supxlabel("functional class of one held-out gene (blue: its true classes)")
    figure.supylabel("probability")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=90)


def run(plot_path: pathlib.Path) -> tuple[np.ndarray, np.ndarray]:
    """Each label's held-out average precision: the model's, and a constant prediction's."""
    features, labels = load()
    hidden = np.random.default_rng(0).random(labels.shape) < MISSING
    model = train(features[:TRAINING_ROWS], np.where(hidden, np.nan, labels)[:TRAINING_ROWS])
    logits, truth = model(features[TRAINING_ROWS:]), labels[TRAINING_ROWS:]
    scores = average_precision_score(truth, jaxact.sigmoid(logits), average=None)
    constant = average_precision_score(truth, np.zeros(truth.shape), average=None)
    print("label  average precision  constant baseline")
    for name, ours, baseline in [
        *zip(range(1, 15), scores, constant, strict=True),
        ("mean", scores.mean(), constant.mean()),
    ]:
        print(f"{name:>5}  {ours:17.3f}  {baseline:17.3f}")
    plot(logits[0], truth[0], plot_path)
    return scores, constant


if __name__ == "__main__":
    run(pathlib.Path("results/sigmoid-or-softmax.png"))
    print("The plot is results/sigmoid-or-softmax.png")
