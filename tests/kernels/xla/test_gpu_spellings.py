"""The XLA route as a GPU spells it, run on whatever device is present."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxact
import reference
from jaxact_kernels.maths import online, pairwise
from jaxact_kernels.maths.hardmax import Hardmax
from jaxact_kernels.maths.softmax import Softmax
from jaxact_kernels.maths.statistics import Statistics, Weighting
from jaxact_kernels.maths.weighted import WeightedSum
from row_cases import bound, inputs
from support import assert_close, assert_matches, in_float64, library, normal, quick_jit, tuned

XLA = library(implementation="xla")
WIDTH = 64


def rows():
    """Ordinary, confident, tied, empty, overflowed and NaN rows, and ones at the lowest float."""
    x = np.array(normal(0, (12, WIDTH)))
    x[1, 37], x[2, [3, 40, 41]], x[3], x[4, :50] = 40, 20, -np.inf, -np.inf
    x[5, 9], x[6, [9, 50]], x[7, 63], x[8, [0, 30]] = np.inf, np.inf, np.nan, [np.nan, np.inf]
    x[9], x[10, 1:] = np.finfo("float32").min, np.finfo("float32").min
    x[11] = np.sort(x[11])
    return x


def in_a_tree(program, tile):
    """Each lane takes a few classes in turn, and then the lanes merge in halves."""
    merge = functools.partial(pairwise.merge_pair, program)
    states = pairwise.state_of_each_class(program, tile)
    states = jax.tree.map(lambda v: jnp.broadcast_to(v, tile["x"].shape).reshape(-1, 8, 8), states)
    lanes = pairwise.state_of_no_class(program, tile)
    for turn in range(8):
        lanes = merge(lanes, jax.tree.map(operator.itemgetter((..., turn)), states))
    for half in (4, 2, 1):
        halves = (slice(half), slice(half, None))
        lanes = merge(*({n: v[:, each] for n, v in lanes.items()} for each in halves))
    return pairwise.as_row_state(program, lanes)


def as_kernels_do(program, tile):
    """Each lane absorbs its classes, and then all lanes merge at once."""
    row = {name: value for name, value in tile.items() if value.shape[-1] == 1}
    first, lanes = operator.itemgetter(0), None
    for turn in range(8):
        part = {name: value[:, turn::8] for name, value in tile.items() if name not in row}
        lanes = online.absorb(program, row, lanes, [part], first, first)
    return online.merge_parts(program, row, lanes, axis=-1)


OPTIONS = {"inverse_temperature": 3.0, "soft_cap": 30.0}


@pytest.mark.parametrize(
    ("program", "operands"),
    [
        (Softmax(), ["where", "inverse_temperature"]),
        (Statistics(), []),
        (Statistics(mean_gap=True, has_cap=True), ["where", *OPTIONS]),
        (Statistics(weighting=Weighting.LABELS), ["gap_weights"]),
        (Statistics(weighting=Weighting.SMOOTHING), ["gap_weights", "inverse_temperature"]),
        (WeightedSum(), ["b"]),
    ],
)
def test_the_pairwise_merge_agrees_with_the_kernels(program, operands):
    x, draws = rows(), np.random.default_rng(1).uniform(size=(12, WIDTH)).astype("float32")
    weights = np.where(draws < 0.3, 0, draws / WIDTH)
    available = {"where": draws > 0.1, "gap_weights": weights, "b": draws}
    available |= {name: np.full((12, 1), value, "float32") for name, value in OPTIONS.items()}
    tile = {"x": x} | {name: available[name] for name in operands}

    def results(reduce, tile):
        values = program.finish(tile, reduce(program, tile))
        return {name: values[name] for name in program.row_outputs()} | program.emit(tile | values)

    ours, theirs = (
        jax.device_get(quick_jit(functools.partial(results, reduce))(tile))
        for reduce in (in_a_tree, as_kernels_do)
    )
    # The other statistics of a row that overflowed or holds a NaN reach no result.
    is_finite = np.isfinite(np.maximum(x.max(-1), 0))
    for name in ours:
        compared = slice(None) if name in ("max", "rest", "y") else is_finite
        assert_close(ours[name][compared], theirs[name][compared], ulps=64)


def test_the_pairwise_merge_finds_the_first_maximum():
    tile = {"x": jnp.asarray(rows()), "column": jnp.tile(jnp.arange(WIDTH), (12, 1))}
    found = quick_jit(lambda t: Hardmax().emit(t | Hardmax().finish(t, in_a_tree(Hardmax(), t))))
    assert_close(found(tile)["one_hot"], jaxact.hardmax(tile["x"]), ulps=0)


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        *((name, "9.0") for name in ("softmax", "log_softmax+options", "kl")),
        *((name, "7.5") for name in ("softmax+options", "label_loss+options", "kl")),
    ],
)
@pytest.mark.one_in(3)
def test_values_and_gradients(name, capability):
    data, arguments = inputs(name, (3, 70))
    with tuned(xla_as_on_gpu=capability):
        assert_matches(bound(name, XLA, data), bound(name, reference, data), *arguments, noise=24)


def test_a_large_state_on_a_strided_axis_is_reduced_in_groups():
    x = normal(0, (2, 1009, 3), "bfloat16")
    with tuned(xla_as_on_gpu="9.0"):
        lowered = jax.jit(lambda x: XLA.entropy(x, 1)).lower(x)
    assert lowered.as_text().count("stablehlo.reduce(") == 3
    expected = in_float64(lambda x: reference.entropy(x, 1), x)
    assert_close(lowered.compile()(x), expected, ulps=16)


@pytest.mark.parametrize("width", [100, 20000])
def test_a_program_exported_for_gpus_runs(width):
    step = jax.jit(jax.grad(lambda x: (XLA.log_softmax(x, temperature=2.0) ** 2).sum()))
    x = normal(0, (2, width))
    with tuned(xla_as_on_gpu="9.0"):
        exported = jax.export.export(step, platforms=["cpu", "cuda"])(x)
    assert_close(exported.call(x), step(x), ulps=64, noise=256)
