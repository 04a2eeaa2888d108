"""The segment functions, against float64."""

import os
from math import inf, nan

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxact
import reference
from jaxact_benchmarks.collectives import collectives
from support import (
    ON_ACCELERATOR,
    assert_close,
    assert_matches,
    f64,
    in_float64,
    integers,
    normal,
    quick_jit,
    tuned,
    uniform,
    with_gradients,
)

NAMES = ["segment_softmax", "segment_log_softmax", "segment_logsumexp"]
COUNT = 6
# Unsorted, with ids out of range on both sides, a lone entry and an empty segment.
IDS = np.array([3, 0, 9, 3, 1, 0, -1, 3, 5, 0, 1, 5, 3, 6, 2, 0], "int32")
MASK = np.arange(16) % 7 != 3


def logits(dtype="float32"):
    """One segment is confident, and the entries that are left out hold NaN."""
    x = normal(0, (16, 2), dtype).at[1].add(15).at[4, 0].set(-inf)
    return jnp.where((~MASK | (IDS < 0) | (IDS >= COUNT))[:, None], nan, x)


@pytest.fixture(params=["xla"] if ON_ACCELERATOR else ["xla", "llvm"])
def each_route(request):
    with jaxact.use_implementation(request.param):
        yield


@pytest.mark.parametrize(("entries", "heads"), [(1003, 1), (777, 6), (601, 12)])
def test_many_entries_in_parts(entries, heads):
    x, ids = normal(0, (entries, heads), scale=1), integers(1, (entries,), 3)

    def both(library):
        return lambda x: (library.segment_softmax(x, ids, 2), library.segment_logsumexp(x, ids, 2))

    with tuned(thread_elements=1):
        assert_matches(both(jaxact), both(reference), x, noise=32)
    routes = {each.route for each in jaxact.explain(both(jaxact), x)}
    assert routes == {"llvm"} or ON_ACCELERATOR or "JAXACT_IMPLEMENTATION" in os.environ


@pytest.mark.parametrize("name", NAMES)
def test_matches_float64(name, each_route):
    assert_matches(
        lambda x: getattr(jaxact, name)(x, IDS, COUNT, where=MASK),
        lambda x: getattr(reference, name)(x, IDS, COUNT, where=MASK[:, None]),
        logits().at[4, 0].set(1),
        noise=0,
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_segment_has_the_edge_cases_of_a_row(name, each_route):
    rows = jnp.array([[0, -inf, 1], [-inf] * 3, [0, inf, 1], [nan, 0, 1], [20, 0, 0]], "bfloat16")
    ids = np.tile(np.arange(5, dtype="uint8"), 3)
    dense = getattr(jaxact, name.removeprefix("segment_"))

    def by_segments(rows):
        found = getattr(jaxact, name)(rows.T.ravel(), ids, 5)
        return found if name == "segment_logsumexp" else found.reshape(3, 5).T

    found = quick_jit(with_gradients(by_segments))(rows)
    assert found[0].dtype == "bfloat16"
    assert_close(found, quick_jit(with_gradients(lambda x: dense(x, -1)))(rows))


def test_a_long_segment_keeps_its_digits(each_route):
    x, ids = uniform(0, (2**20,)), np.zeros(2**20, "int32")
    assert_close(jaxact.segment_softmax(x, ids, 1), np.exp(f64(x)) / np.exp(f64(x)).sum(), ulps=4)


def test_no_entries_and_no_segments():
    assert jaxact.segment_logsumexp(np.zeros((0, 1)), np.zeros(0, int), 1).tolist() == [[-inf]]
    assert jaxact.segment_logsumexp([1.0], [0], 0).shape == (0,)
    assert jaxact.segment_softmax([1.0], [0], 0).tolist() == [0]


@pytest.mark.parametrize("axes", [(0, 0), (None, 0), (0, None)])
def test_vmap_over_logits_and_ids(axes, each_route):
    x, ids = normal(0, (3, 8, 2)), integers(1, (3, 8), 4)
    x, ids = (each if axis == 0 else each[0] for each, axis in zip((x, ids), axes, strict=True))

    def mapped(library):
        return lambda x: jax.vmap(lambda x, i: library.segment_log_softmax(x, i, 3), axes)(x, ids)

    assert_matches(mapped(jaxact), mapped(reference), x)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("name", NAMES)
def test_sharded_entries_exchange_only_values_per_segment(name, kind):
    mesh = jax.make_mesh((4, 2), ("entries", "heads"), (kind,) * 2, devices=jax.devices("cpu"))
    specs = PartitionSpec("entries", "heads"), PartitionSpec("entries")
    arrays = np.asarray(normal(0, (64, 2))), np.tile(IDS, 4)
    placed = jax.device_put(arrays, tuple(NamedSharding(mesh, spec) for spec in specs))

    def step(library, x, ids):
        y, pullback = jax.vjp(lambda x: getattr(library, name)(x, ids, COUNT), x)
        return y, pullback(jnp.cos(jnp.where(y > -inf, y, 0.0)))

    compiled = quick_jit(lambda *a: step(jaxact, *a)).lower(*placed).compile()
    assert_close(compiled(*placed), in_float64(lambda *a: step(reference, *a), *arrays), 48, 24)
    assert {each.kind for each in collectives(compiled)} == {"all-reduce"}
    assert max(each.elements for each in collectives(compiled)) <= 4 * COUNT


def test_export_with_a_symbolic_number_of_entries():
    (size,) = jax.export.symbolic_shape("n")
    types = jax.ShapeDtypeStruct((size,), "float32"), jax.ShapeDtypeStruct((size,), "int32")
    exported = jax.export.export(jax.jit(lambda x, i: jaxact.segment_softmax(x, i, 2)))(*types)
    assert exported.call(jnp.zeros(3), jnp.array([1, 0, 1])).tolist() == [0.5, 1, 0.5]
