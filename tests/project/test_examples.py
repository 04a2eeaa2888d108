"""Each example reaches its outcome."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gpt2
import language_model
import post_training
import softmax_head
from support import needs_nnx

pytestmark = pytest.mark.usefixtures("lenient")
TINY = gpt2.GPT2(vocabulary=64, positions=16, width=16, heads=2, layers=1)


def test_softmax_head_on_iris(capsys):
    assert softmax_head.run("iris")[0] >= 0.92
    said = "training step: log_softmax float32[128, 3]: llvm" in capsys.readouterr().out
    assert said == (jax.default_backend() == "cpu")


@pytest.mark.slow
def test_softmax_head_on_digits_and_its_kernels():
    accuracy, logits = softmax_head.run("digits")
    assert accuracy >= 0.96
    assert max(softmax_head.compare_kernels(logits[:8]).values()) < 1e-5


@needs_nnx
def test_sigmoid_head(tmp_path):
    import sigmoid_head

    scores, constant = sigmoid_head.run(tmp_path / "plot.png")
    assert scores.mean() > constant.mean() + 0.1
    assert (scores > constant).sum() >= 13
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@needs_nnx
def test_the_transformer_learns_a_text_and_its_greedy_row_repeats_it():
    from flax import nnx

    import transformer

    model, text = transformer.Transformer(1, nnx.Rngs(0)), b"black sphinx " * 80
    assert transformer.train(model, text, steps=150, batch_size=4) < 0.3
    assert model.blocks[0].attend.attention_fn.sinks[...].all()
    greedy, hot = transformer.sample(model, text[:6], [0.0, 100.0])
    assert greedy == text[:64] != hot


@pytest.mark.slow
def test_attention_is_causal():
    tokens = jnp.arange(8)[None]
    variables = TINY.init(jax.random.key(0), tokens)
    before, after = (jax.jit(TINY.apply)(variables, t) for t in (tokens, tokens.at[0, 5].set(40)))
    np.testing.assert_array_equal(before[0, :5], after[0, :5])
    assert (before[0, 6] != after[0, 6]).any()


@pytest.mark.slow
def test_fine_tuning_lowers_the_loss_as_optax_does():
    batches = np.tile(np.arange(9), (60, 4, 1))
    params = TINY.init(jax.random.key(0), batches[0])["params"]
    ours, theirs = (
        language_model.fine_tune(TINY, params, head, batches)
        for head in (language_model.fused_head, language_model.optax_head)
    )
    assert ours["held-out loss after"] < ours["held-out loss before"] - 0.03
    assert ours["held-out loss after"] == pytest.approx(theirs["held-out loss after"], abs=0.02)
    assert ours["held-out z-loss after"] == pytest.approx(1e-4 * np.log(64) ** 2, rel=0.02)
    assert ours["loss error"] < 1e-6
    assert ours["gradient error"] < 2**-7


@pytest.mark.parametrize("loss", [post_training.distillation_loss, post_training.preference_loss])
@pytest.mark.slow
def test_post_training_losses_match_the_plain_ones(loss):
    batch = np.arange(18).reshape(2, 9)
    initialise = jax.jit(lambda key: jax.tree.map(lambda p: 4 * p, TINY.init(key, batch)["params"]))
    networks = [post_training.Network(TINY, initialise(jax.random.key(seed))) for seed in (0, 1)]
    ours = post_training.train(functools.partial(loss, True), *networks, batch, steps=10)
    plain = jax.jit(lambda: loss(False, *networks, jnp.asarray(batch)))()
    assert ours["first loss"] == pytest.approx(float(plain), rel=0.02)
    assert ours["last loss"] < ours["first loss"]
