"""Every function under JAX's transformations and checks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxact
import reference
from row_cases import CASES, bound, inputs
from support import assert_close, cotangents_for, in_float64, integers, normal, quick_jit, uniform

_LABELS = np.array([1, -1, 4])


def _row_function(name):
    data, arguments = inputs(name, (3, 5))
    return lambda lib, *a: CASES[name](lib, data, *a), arguments


FUNCTIONS = {name: _row_function(name) for name in CASES} | {
    **{
        name: (
            lambda lib, x, name=name: getattr(lib, name)(x, np.array([2, 0, 2, 5, 2]), 3),
            [normal(0, (5, 2))],
        )
        for name in ("segment_softmax", "segment_log_softmax", "segment_logsumexp")
    },
    "silu": (lambda lib, x: lib.silu(x), [normal(0, (3, 5)).at[0, 0].set(0)]),
    "binary_loss": (
        lambda lib, x, y, w: lib.sigmoid_binary_cross_entropy(x, y, pos_weight=w),
        [normal(0, (3, 5)).at[0, 0].set(0), uniform(1, (3, 5)), uniform(2, (5,))],
    ),
    "focal_loss": (
        lambda lib, x, y, a, g: lib.sigmoid_focal_loss(x, y, alpha=a, gamma=g),
        [normal(0, (3, 5)).at[0, 0].set(0), uniform(1, (3, 5)), jnp.float32(0.3), jnp.float32(1.5)],
    ),
    "linear": (
        lambda lib, h, w: lib.linear_softmax_cross_entropy(h, w, _LABELS, chunk_size=(2, 4)),
        [normal(0, (3, 4), scale=1), normal(1, (4, 5), scale=1)],
    ),
    "linear_js": (
        lambda lib, h, w: lib.linear_softmax_js_divergence(h, w, h[:, :2], w[2:], chunk_size=2),
        [normal(0, (3, 4), scale=1), normal(1, (4, 5), scale=1)],
    ),
    "linear_sigmoid": (
        lambda lib, h, w: lib.linear_sigmoid_binary_cross_entropy(
            h, w, _LABELS[:, None], chunk_size=(2, 4), reduction="mean"
        ),
        [normal(0, (3, 4), scale=1), normal(1, (4, 5), scale=1)],
    ),
    "linear_mean": (
        lambda lib, h, w: lib.linear_softmax_cross_entropy(
            h, w, _LABELS, chunk_size=2, reduction="mean"
        ),
        [normal(0, (3, 4), scale=1), normal(1, (4, 5), scale=1)],
    ),
}


def scalar(function, library):
    """A scalar function of a list of arguments, which is not linear in the outputs."""

    def total(arguments):
        outputs = jax.tree.leaves(function(library, *arguments))
        finite = [jnp.where(jnp.isfinite(output), output, 0.0) for output in outputs]
        return sum(
            jnp.sum(w * (y + 0.125 * y * y))
            for y, w in zip(finite, cotangents_for(finite), strict=True)
        )

    return total


def along(f):
    return lambda a: jax.jvp(f, (a,), (cotangents_for(a),))[1]


def in_scan(f):
    return lambda a: jax.lax.scan(
        lambda total, _: (total + f(a) * (1 + total / 64), None), 0 * a[0].sum(), length=2
    )[0]


def batched(f, first_only):
    def mapped(a):
        axes = [0 if i == 0 or not first_only else None for i in range(len(a))]
        stacked = [
            x if axis is None else jnp.stack([x, x / 2]) for x, axis in zip(a, axes, strict=True)
        ]
        return jax.vmap(f, (axes,))(stacked)

    return mapped


def squared_norm(f):
    return lambda a: sum(jnp.sum(g * g) for g in f(a))


EVERYWHERE = {
    "jvp": along,
    "hessian-vector": lambda f: along(jax.grad(f)),
    "vmap-grad": lambda f: batched(jax.grad(f), first_only=True),
}
ON_SOME = {
    "jacfwd": jax.jacfwd,
    "linearize": lambda f: lambda a: jax.linearize(f, a)[1](cotangents_for(a)),
    "hessian": jax.hessian,
    "grad-of-grad": lambda f: jax.grad(squared_norm(jax.grad(f))),
    "grad-of-jvp": lambda f: jax.grad(along(f)),
    "third-order": lambda f: along(along(along(f))),
    "grad-vmap": lambda f: jax.grad(lambda a: batched(f, first_only=False)(a).sum()),
    "remat": lambda f: jax.grad(jax.checkpoint(f)),
    "scan": lambda f: jax.grad(in_scan(f)),
    "second-order-scan": lambda f: along(jax.grad(in_scan(f))),
    "cond": lambda f: jax.grad(
        lambda a: jax.lax.cond(a[0].sum() < 1e9, f, lambda a: 0 * a[0].sum(), a)
    ),
}


def check(name, transformation, library=jaxact):
    function, arguments = FUNCTIONS[name]
    found = quick_jit(transformation(scalar(function, library)))(arguments)
    expected = in_float64(transformation(scalar(function, reference)), arguments)
    flat = [
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(each)])
        for each in (found, expected)
    ]
    assert_close(*flat, ulps=256, noise=64)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("transformation", EVERYWHERE)
@pytest.mark.one_in(5)
def test_every_function(name, transformation):
    check(name, EVERYWHERE[transformation])


@pytest.mark.parametrize("name", ["softmax", "log_softmax+options", "label_loss", "linear_mean"])
@pytest.mark.parametrize("transformation", ON_SOME)
@pytest.mark.one_in(5)
def test_every_transformation(name, transformation):
    check(name, ON_SOME[transformation])


@pytest.mark.parametrize("transformation", ["hessian-vector", "vmap-grad", "scan"])
@pytest.mark.one_in(2)
def test_every_route(api, transformation):
    check("log_softmax+options", (EVERYWHERE | ON_SOME)[transformation], api)


@pytest.mark.parametrize("name", ["logsumexp+options", "dense_loss", "kl", "label_loss+options"])
@pytest.mark.one_in(2)
def test_grad_of_vmap_over_all_but_the_logits(name):
    function, (x, *others) = FUNCTIONS[name]

    def gradient(library):
        def total(x, others):
            stacked = [jnp.stack([each, each / 2]) for each in others]
            return jax.vmap(lambda others: scalar(function, library)([x, *others]))(stacked).sum()

        return jax.grad(total)

    expected = in_float64(gradient(reference), x, others)
    assert_close(quick_jit(gradient(jaxact))(x, others), expected, ulps=256, noise=64)


def test_jacrev_batches_only_the_cotangent(api):
    x = normal(0, (4,))
    assert_close(jax.jacrev(api.softmax)(x), in_float64(jax.jacrev(reference.softmax), x), ulps=32)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.one_in(4)
def test_clean_under_jax_checks(name):
    function, arguments = FUNCTIONS[name]
    # The leak checker is slow, and one function of each mechanism shows as much as all.
    with jax.debug_nans(True), jax.check_tracer_leaks(name in ("softmax", "linear")):
        gradients = jax.grad(scalar(function, jaxact))(arguments)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_without_jit():
    x = normal(0, (2, 5))
    with jax.disable_jit():
        found = jax.grad(lambda x: jaxact.log_softmax(x, np.int64(1), temperature=2.0)[0, 0])(x)
    assert_close(found, in_float64(jax.grad(lambda x: reference.log_softmax(x / 2)[0, 0]), x))


@pytest.mark.parametrize("name", [name for name in CASES if name != "dense_loss+options"])
def test_saves_one_array_per_differentiable_input(name):
    shape = (7, 33)
    data, arguments = inputs(name, shape, "bfloat16")
    logits = [argument for argument in arguments if argument.shape == shape]
    _, pullback = jax.vjp(lambda *a: bound(name, jaxact, data)(*a, *arguments[len(a) :]), *logits)
    saved = {
        id(leaf): leaf
        for leaf in jax.tree.leaves(pullback)
        if leaf.shape == shape and leaf.dtype != bool
    }
    # Under a cap, softmax saves its input beside its result.
    count = len(logits) + (name == "softmax+options")
    assert [leaf.dtype for leaf in saved.values()] == [jnp.bfloat16] * count


def test_softmax_saves_its_output():
    y, pullback = jax.vjp(jaxact.softmax, normal(0, (7, 33)))
    (saved,) = jax.tree.leaves(pullback)
    np.testing.assert_array_equal(saved, y)


@pytest.mark.parametrize(
    "name", ["sigmoid", "softplus", "log_sigmoid", "logit", "log1mexp", "silu"]
)
def test_elementwise_functions_save_one_narrow_array(name):
    _, pullback = jax.vjp(getattr(jaxact, name), uniform(0, (9,), "bfloat16"))
    assert [leaf.dtype for leaf in jax.tree.leaves(pullback)] == [jnp.bfloat16]


def test_vmap_leaves_a_shared_mask_small():
    mask = uniform(0, (6, 9)) > 0.5
    softmax = jax.vmap(lambda x: jaxact.softmax(x, where=mask, implementation="interpret_tpu"))
    text = jax.jit(softmax).lower(normal(1, (4, 6, 9))).as_text()
    assert "1x6x9xi1" in text
    assert "4x6x9xi1" not in text


def test_a_new_option_value_compiles_nothing():
    x, labels = normal(0, (3, 17)), integers(1, (3,), 17)

    def loss(value):
        options = dict.fromkeys(["label_smoothing", "z_loss", "temperature", "soft_cap"], value)
        return jaxact.softmax_cross_entropy_with_integer_labels(x, labels, **options)

    first = loss(0.5)
    with jax.no_tracing():
        assert (np.asarray(loss(0.25)) != np.asarray(first)).all()
