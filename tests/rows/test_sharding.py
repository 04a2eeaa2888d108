"""Eight CPU devices: the results of one device, with only a few values per row crossing."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxact
from jaxact_benchmarks.collectives import collectives
from jaxact_kernels.tuning import tuning
from row_cases import CASES, Data, inputs
from support import (
    INTERPRETERS,
    assert_close,
    cotangents_for,
    integers,
    library,
    normal,
    quick_jit,
    uniform,
)

ROWS, WIDTH = 8, 256
EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
SOME = ["softmax", "log_softmax+options", "label_loss+options"]
# A GPU's one-pass reduction gathers each shard's state, where the plain one adds them up.
ROW_COLLECTIVES = {"all-reduce", "all-gather"} if tuning.get().xla_as_on_gpu else {"all-reduce"}


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def make_mesh(kind):
    return jax.make_mesh((2, 4), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))


def specs_of(arrays, rows, classes):
    by_size = {ROWS: rows, WIDTH: classes}
    return jax.tree.map(lambda a: P(*map(by_size.get, a.shape)), arrays)


def put(arrays, mesh, rows, classes):
    shardings = jax.tree.map(
        lambda spec: NamedSharding(mesh, spec), specs_of(arrays, rows, classes)
    )
    return jax.device_put(arrays, shardings)


def case_inputs(name):
    """One shard of classes is wholly masked, and one row is confident."""
    data, (x, *others) = inputs(name, (ROWS, WIDTH))
    return Data(data.labels, data.where.at[:, 64:128].set(False)), [x.at[0, 0].set(30), *others]


def weighted(outputs):
    """A scalar whose cotangents differ from element to element, however they are sharded."""
    finite = [jnp.where(jnp.isfinite(y), y, 0.0) for y in jax.tree.leaves(outputs)]
    return sum(jnp.sum(y * y) for y in finite)


def outputs_and_gradients(function):
    def step(data, arguments):
        outputs, pullback = jax.vjp(lambda a: function(data, a), arguments)
        return outputs, pullback(jax.grad(weighted)(outputs))

    return quick_jit(step)


@functools.cache
def on_one_device(name):
    return jax.device_get(
        outputs_and_gradients(lambda d, a: CASES[name](jaxact, d, *a))(*case_inputs(name))
    )


def check(name, function, mesh, rows, classes, kinds=ROW_COLLECTIVES):
    arrays = put(case_inputs(name), mesh, rows, classes)
    compiled = outputs_and_gradients(function).lower(*arrays).compile()
    outputs, gradients = compiled(*arrays)
    assert_close(outputs, on_one_device(name)[0], ulps=64)
    assert_close(gradients, on_one_device(name)[1], ulps=64, noise=32)
    crossing = collectives(compiled)
    # Class weights are replicated over the rows, so their gradient is summed: one value per class.
    assert [c for c in crossing if c.kind not in kinds or c.elements > WIDTH] == []
    if classes is None and "+options" not in name:
        assert not crossing


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("kind", [EXPLICIT, AUTO])
@pytest.mark.one_in(5)
def test_jit_with_rows_and_classes_sharded(kind, name):
    check(name, lambda d, a: CASES[name](jaxact, d, *a), make_mesh(kind), "data", "model")


@pytest.mark.parametrize("name", [*SOME, "label_loss", "kl"])
@pytest.mark.parametrize("kind", [EXPLICIT, AUTO])
@pytest.mark.one_in(3)
def test_jit_with_rows_sharded(kind, name):
    mesh = make_mesh(kind)
    check(name, lambda d, a: CASES[name](jaxact, d, *a), mesh, ("data", "model"), None)


def mapped(name, mesh, rows, classes, route="auto", **keywords):
    lib = library(axis_name=classes, implementation=route)
    return jax.shard_map(
        lambda d, a: CASES[name](lib, d, *a),
        mesh=mesh,
        in_specs=specs_of(case_inputs(name), rows, classes),
        out_specs=specs_of(on_one_device(name)[0], rows, classes),
        **keywords,
    )


@pytest.mark.parametrize("name", CASES)
@pytest.mark.one_in(3)
def test_axis_name_without_check_vma(name):
    mesh = make_mesh(AUTO)
    check(name, mapped(name, mesh, "data", "model", check_vma=False), mesh, "data", "model")


@pytest.mark.parametrize("name", SOME)
@pytest.mark.parametrize("classes", [None, "model"])
def test_shard_map(name, classes):
    mesh = make_mesh(EXPLICIT)
    check(name, mapped(name, mesh, "data", classes), mesh, "data", classes)


@pytest.mark.parametrize("kind", [EXPLICIT, AUTO])
@pytest.mark.parametrize("manual", ["data", "model"])
def test_partly_manual(kind, manual):
    if kind == EXPLICIT and jax.__version_info__ < (0, 11, 2):
        pytest.skip("this JAX's shard_map itself gathers over the Explicit axes that it leaves")
    mesh, name = make_mesh(kind), "label_loss+options"
    rows, classes = ("data", None) if manual == "data" else (None, "model")
    kinds = ("all-reduce", "all-gather")  # before JAX 0.12, the small operands get gathered
    check(
        name, mapped(name, mesh, rows, classes, axis_names={manual}), mesh, "data", "model", kinds
    )


@pytest.mark.parametrize("interpreter", INTERPRETERS)
@pytest.mark.parametrize("name", ["softmax", "label_loss"])
@pytest.mark.slow
def test_kernels_run_on_each_shard(interpreter, name):
    mesh, lib = make_mesh(EXPLICIT), library(implementation=interpreter)
    classes = "model" if name == "label_loss" else None
    check(name, lambda d, a: CASES[name](lib, d, *a), mesh, "data", classes)


@pytest.mark.parametrize(
    "name", ["softmax+options", "logsumexp+options", "label_loss+options", "kl"]
)
@pytest.mark.one_in(3)
def test_forward_mode_and_second_order_across_shards(name):
    mesh, (data, arguments) = make_mesh(AUTO), case_inputs(name)

    def derivatives(function):
        both = jax.value_and_grad(lambda a: weighted(function(data, a)))
        return quick_jit(lambda a: jax.jvp(both, (a,), (cotangents_for(a),))[1])(arguments)

    expected = derivatives(lambda d, a: CASES[name](jaxact, d, *a))
    assert_close(derivatives(mapped(name, mesh, "data", "model")), expected, ulps=512, noise=512)


def test_hardmax_gives_a_tie_between_shards_to_the_first():
    x = jnp.zeros((ROWS, WIDTH)).at[1, [100, 200]].set(1).at[2, 255].set(jnp.nan)
    found = jaxact.hardmax(put(x, make_mesh(EXPLICIT), "data", "model"))
    assert_close(found, jaxact.hardmax(x))


def test_pmap_follows_the_convention_of_psum():
    x, labels = normal(0, (8, 3, 4)), integers(1, (3,), 32)

    def ours(x):
        return jaxact.softmax_cross_entropy_with_integer_labels(x, labels, axis_name="i").sum()

    def by_hand(x):
        mine = labels[:, None] == jax.lax.axis_index("i") * 4 + jnp.arange(4)[None]
        total, chosen = jax.lax.psum((jnp.exp(x).sum(-1), jnp.where(mine, x, 0).sum(-1)), "i")
        return (jnp.log(total) - chosen).sum()

    def run(f):
        def both(x):
            return jax.value_and_grad(f)(x), jax.jvp(f, (x,), (x,))[1]

        return jax.pmap(both, "i", devices=jax.devices("cpu"))(x)

    assert_close(run(ours), run(by_hand), ulps=64)


@pytest.mark.parametrize("route", ["xla", "interpret_tpu"])
@pytest.mark.one_in(2)
def test_pmap_over_rows(route):
    x, softmax = normal(0, (8, 3, 4)), functools.partial(jaxact.softmax, implementation=route)
    found = jax.pmap(jax.grad(lambda x: weighted(softmax(x))), devices=jax.devices("cpu"))(x)
    assert_close(found, jax.grad(lambda x: weighted(jaxact.softmax(x)))(x), ulps=64, noise=16)


@pytest.mark.parametrize(
    ("classes", "route"), [(None, "xla"), ("model", "xla"), ("model", "interpret_tpu")]
)
@pytest.mark.one_in(3)
def test_vmap_scan_and_remat_on_an_explicit_mesh(classes, route):
    x, labels, mesh = normal(0, (ROWS, WIDTH)), integers(1, (ROWS,), WIDTH), make_mesh(EXPLICIT)

    def total(x, labels, route):
        loss = functools.partial(
            jaxact.softmax_cross_entropy_with_integer_labels, implementation=route
        )

        def step(x, _):
            return x / 2, jax.vmap(jax.checkpoint(loss))(x, labels).sum()

        return jax.lax.scan(step, x, length=2)[1].sum()

    both = jax.jit(jax.value_and_grad(total), static_argnums=2)
    expected = both(x, labels, "xla")
    with jax.set_mesh(mesh):
        assert_close(both(*put((x, labels), mesh, "data", classes), route), expected, ulps=64)


@pytest.mark.parametrize(
    "function",
    [
        jaxact.softmax,
        lambda x, where: jaxact.sigmoid_focal_loss(x, 1.0, where=where),
        jaxact.hardmax,
    ],
)
@pytest.mark.parametrize("mask_spec", [P(), P("model", "data")])
def test_operands_sharded_differently(function, mask_spec):
    x, where, mesh = normal(0, (ROWS, WIDTH)), uniform(1, (ROWS, WIDTH)) > 0.2, make_mesh(EXPLICIT)
    step = outputs_and_gradients(lambda where, x: function(x, where=where))
    found = step(
        jax.device_put(where, NamedSharding(mesh, mask_spec)), put(x, mesh, "data", "model")
    )
    assert_close(found, step(where, x), ulps=64, noise=16)


@pytest.mark.parametrize("kind", [EXPLICIT, AUTO])
@pytest.mark.parametrize("function", [jaxact.softplus, jaxact.log_softmax])
def test_the_cpu_spellings_of_large_inputs_gather_nothing(kind, function):
    x = normal(0, (WIDTH * 2, ROWS * 5, ROWS))
    sharded = jax.device_put(x, NamedSharding(make_mesh(kind), P("data", None, "model")))
    step = outputs_and_gradients(lambda _, x: function(x))
    compiled = step.lower(None, sharded).compile()
    assert_close(compiled(None, sharded), step(None, x), ulps=64, noise=16)
    assert {each.kind for each in collectives(compiled)} <= ROW_COLLECTIVES
    assert all(each.elements < x.size / 2 for each in collectives(compiled))


@pytest.mark.parametrize("kind", [EXPLICIT, AUTO])
@pytest.mark.parametrize("classes", [None, "model"])
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.one_in(3)
def test_linear_head(kind, classes, reduction):
    tokens, features, mesh = (ROWS, 37), 5, make_mesh(kind)
    labels = integers(0, tokens, WIDTH).at[:4].set(-1)
    arguments = [
        normal(1, (*tokens, features), scale=1),
        normal(2, (features, WIDTH), scale=1),
        normal(3, (WIDTH,)),
    ]

    def loss(labels, a):
        return jaxact.linear_softmax_cross_entropy(
            a[0], a[1], labels, bias=a[2], reduction=reduction, chunk_size=8, label_smoothing=0.1
        )

    arrays = put((labels, arguments), mesh, "data", classes)
    compiled = outputs_and_gradients(loss).lower(*arrays).compile()
    assert_close(
        compiled(*arrays), outputs_and_gradients(loss)(labels, arguments), ulps=64, noise=32
    )
    assert {each.kind for each in collectives(compiled)} <= ROW_COLLECTIVES
    assert max(each.elements for each in collectives(compiled)) <= features * WIDTH


HEADS = {
    "metrics": lambda labels, h, w, **keywords: jaxact.linear_softmax_cross_entropy(
        h, w, labels, reduction="mean", return_aux=True, **keywords
    ),
    "distillation": lambda _, h, w, **keywords: jaxact.linear_softmax_js_divergence(
        h, w, h[..., :3], w[2:], reduction="mean", **keywords
    ),
    "sigmoid": lambda labels, h, w, **keywords: jaxact.linear_sigmoid_binary_cross_entropy(
        h, w, labels[..., None], bias=-1.0, reduction="sum", **keywords
    ),
}


@pytest.mark.parametrize("kind", [EXPLICIT, AUTO, "unchecked shard_map"])
@pytest.mark.parametrize("name", HEADS)
@pytest.mark.one_in(4)
def test_the_other_heads(name, kind):
    labels = integers(0, (ROWS, 3), WIDTH).at[:2].set(-1)
    arguments = labels, normal(1, (ROWS, 3, 5), scale=1), normal(2, (5, WIDTH), scale=1)
    whole = sharded = functools.partial(HEADS[name], chunk_size=8)
    mesh, rows = make_mesh(AUTO if isinstance(kind, str) else kind), "data"
    if isinstance(kind, str):
        local, rows = functools.partial(whole, axis_name="model"), None
        specs = specs_of(arguments, rows, "model")
        sharded = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False)

    def step(function):
        def loss(*arguments):
            outputs = function(*arguments)
            return jax.tree.leaves(outputs)[0], outputs

        return quick_jit(jax.grad(loss, (1, 2), has_aux=True))

    found = step(sharded)(*put(arguments, mesh, rows, "model"))
    as_floats = jax.tree.map(lambda each: jax.device_get(each).astype("float32"), found)
    assert_close(as_floats, step(whole)(*arguments), ulps=128, noise=64)
