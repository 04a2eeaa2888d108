"""A TPU's logarithm is rough, so programs for it hold the project's own series."""

import re

import jax
import numpy as np
import pytest

import jaxact
from jaxact_benchmarks.truth import ulp_error
from jaxact_kernels.maths import series
from row_cases import CASES, shaped_step
from support import f64

LIMITS = np.finfo("float32")
SPECIAL = [0, 1, -1, -2, np.inf, -np.inf, np.nan, LIMITS.max, LIMITS.tiny]


@pytest.mark.parametrize("name", ["log", "log1p"])
def test_the_series_are_within_two_ulp(name):
    random = np.random.default_rng(0)
    spread = np.exp(random.uniform(-87, 88, 2**16))
    x = np.concatenate([spread, -spread, random.uniform(-1, 3, 2**17), SPECIAL]).astype("float32")
    with np.errstate(all="ignore"):
        true = getattr(np, name)(f64(x))
    assert ulp_error(jax.jit(getattr(series, name))(x), true).max() <= 2


def logarithms(function, *types):
    lowered = jax.jit(function).trace(*types).lower(lowering_platforms=("tpu",))
    return set(re.findall(r"stablehlo\.log\w*", lowered.as_text()))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.one_in(3)
def test_no_row_function_takes_the_chips(name):
    step, types = shaped_step(name, (8, 128), "float32", "auto")
    assert not logarithms(step, *types)


def test_nor_does_any_other_function():
    def total(x):
        functions = jaxact.logit, jaxact.log1mexp, jaxact.softplus, jaxact.log_sigmoid
        results = [function(x) for function in functions]
        results.append(jaxact.sigmoid_focal_loss(x, x, gamma=x))
        results.append(jaxact.segment_log_softmax(x, np.arange(4), 4))
        return sum(results).sum() + jaxact.OnlineSoftmax.from_logits(x).logsumexp()

    assert not logarithms(jax.value_and_grad(total), np.ones(4, "float32"))
    assert logarithms(jax.nn.logsumexp, np.ones(4, "float32"))
