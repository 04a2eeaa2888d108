"""Arguments as users pass them, and the errors for bad ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxact
from support import assert_close, normal

X, LABELS = np.ones((2, 3), "float32"), np.array([0, 1])
WEIGHTS = np.ones((3, 5), "float32")
label_loss = jaxact.softmax_cross_entropy_with_integer_labels
linear = jaxact.linear_softmax_cross_entropy


@pytest.fixture(params=["jit", "no jit"])
def either_way(request):
    with jax.disable_jit(request.param == "no jit"):
        yield


@pytest.mark.usefixtures("either_way")
def test_numpy_arrays_lists_and_scalars():
    x = normal(0, (2, 3))
    expected = jaxact.softmax(
        x, 1, jnp.array([True, False, True]), temperature=jnp.full((2, 1), 2.0)
    )
    for found in [
        jaxact.softmax(
            np.asfortranarray(x, "float64"), np.int64(1), np.array([1, 0, 1]), temperature=2
        ),
        jaxact.softmax(x.tolist(), [-1], [True, False, True], temperature=np.array([2, 2])),
    ]:
        np.testing.assert_array_equal(found, expected)
    assert jaxact.logsumexp(3) == 3
    assert jaxact.sigmoid(0) == 0.5
    assert_close(label_loss(X, 1), label_loss(X, LABELS))


def test_result_dtypes_with_64_bit_types_on():
    with jax.enable_x64(True):
        narrow = jnp.ones((2, 3), "bfloat16")
        assert jaxact.softmax(narrow, temperature=0.3).dtype == "bfloat16"
        assert jaxact.logsumexp(narrow, b=2.0).dtype == "bfloat16"
        assert jaxact.softmax(X.astype("int32")).dtype == "float32"
        assert label_loss(narrow, LABELS, label_smoothing=0.1).dtype == "float32"
        assert jaxact.sigmoid_binary_cross_entropy(narrow, 0.3).dtype == "float32"
        assert jaxact.softmax_cross_entropy(narrow, np.ones((2, 3))).dtype == "float64"
        assert np.isnan(label_loss(X, LABELS + 2**32)).all()


def test_kernels_with_64_bit_types_on(api):
    with jax.enable_x64(True):
        gradient = jax.grad(
            lambda x: api.softmax_cross_entropy_with_integer_labels(x, LABELS).sum()
        )(X)
    assert_close(gradient, 1 / 3 - np.eye(3)[:2])


def test_a_traced_option_out_of_range_gives_nan():
    assert np.isnan(jax.jit(lambda t: jaxact.softmax(X, temperature=t))(-1.0)).all()
    assert np.isnan(jax.jit(lambda s: label_loss(X, LABELS, label_smoothing=s))(2.0)).all()
    assert np.isnan(jax.jit(lambda g: jaxact.sigmoid_focal_loss(X, X, gamma=g))(-1.0)).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxact.softmax(X, 2), ValueError, "out of range for an input with 2"),
        (lambda: jaxact.softmax(X, (1, -1)), ValueError, "twice"),
        (lambda: jaxact.softmax(X, 1.0), TypeError, "static int"),
        (lambda: jaxact.softmax(None), TypeError, "must be an array"),
        (lambda: jaxact.softmax(X, where=np.ones(4, bool)), ValueError, r"`where` \(4,\)"),
        (lambda: jaxact.softmax(X, where=X), TypeError, "must be boolean"),
        (lambda: jaxact.entropy(X, temperature=0), ValueError, "positive"),
        (lambda: jaxact.softmax(X, temperature=jnp.array([1, -1])), ValueError, "at least 0"),
        (lambda: jaxact.softmax(X, dtype=int), TypeError, "floating dtype"),
        (lambda: jaxact.softmax(X, sink=np.ones(3)), ValueError, "one value per row"),
        (lambda: jaxact.softmax(np.array([1j]), sink=0.0), TypeError, "real logits"),
        (lambda: jaxact.softmax(np.array([1j]), temperature=0), ValueError, "positive"),
        (lambda: jaxact.softmax_focal_loss(X, 0, gamma=-1), ValueError, "at least 0"),
        (lambda: jaxact.segment_softmax(X, [0.0, 1.0], 2), TypeError, "integers"),
        (lambda: jaxact.segment_softmax(X, [0, 1, 1], 2), ValueError, "one id for each entry"),
        (lambda: jaxact.segment_softmax(X, [0, 1], 2.0), TypeError, "static int"),
        (lambda: jaxact.segment_softmax(X, [0, 1], -1), ValueError, "at least 0"),
        (lambda: jaxact.segment_softmax(X, [0, 1], 2, where=[True] * 4), ValueError, "broadcast"),
        (lambda: jaxact.softmax(X, temperature=np.ones(3)), ValueError, "one value per row"),
        (lambda: jaxact.softmax(X, implementation="triton"), ValueError, "must be one of"),
        (lambda: jaxact.softmax(X, axis_name="model"), ValueError, "enclosing shard_map"),
        (lambda: jaxact.use_implementation("fast"), ValueError, "must be one of"),
        (lambda: jaxact.entropy(X * 1j), TypeError, "must be real"),
        (lambda: label_loss(X, X), TypeError, "use softmax_cross_entropy"),
        (lambda: label_loss(X, LABELS[:, None]), ValueError, r"without its class axis, \(2,\)"),
        (lambda: label_loss(X, LABELS, where=np.ones(3, bool)), ValueError, "masks examples"),
        (
            lambda: label_loss(X, LABELS, class_weights=np.ones(2)),
            ValueError,
            "one value per class",
        ),
        (lambda: label_loss(X, LABELS, label_smoothing=1.5), ValueError, "between 0 and 1"),
        (lambda: label_loss(X, LABELS, soft_cap=0.0), ValueError, "`soft_cap` must be positive"),
        (lambda: label_loss(X, LABELS, soft_cap=1e-50), ValueError, "normal float32"),
        (lambda: label_loss(X, LABELS, z_loss=-0.1), ValueError, "`z_loss` must be at least 0"),
        (lambda: label_loss(X, LABELS, ignore_index=0.5), TypeError, "one integer"),
        (lambda: jaxact.sigmoid_focal_loss(X, X, alpha=1.1), ValueError, "`alpha` must be between"),
        (lambda: jaxact.sigmoid_focal_loss(X, X, gamma=-1), ValueError, "`gamma` must be at least"),
        (lambda: jaxact.softmax(X * 1j, implementation="llvm"), ValueError, "only through XLA"),
        (lambda: jaxact.softmax_cross_entropy(X, LABELS), ValueError, "with_integer_labels"),
        (lambda: jaxact.sigmoid_focal_loss(X, LABELS), ValueError, "must broadcast"),
        (lambda: linear(X, WEIGHTS.T, LABELS), ValueError, "embedding.T"),
        (lambda: linear(X, WEIGHTS, LABELS[:1]), ValueError, "one class index per token"),
        (lambda: linear(X, WEIGHTS, LABELS, bias=np.ones(3)), ValueError, "`bias` must have"),
        (
            lambda: linear(X, WEIGHTS, LABELS, token_weights=np.ones(3)),
            ValueError,
            "`token_weights`",
        ),
        (lambda: linear(X, WEIGHTS, LABELS, reduction="max"), ValueError, "`reduction`"),
        (lambda: linear(X, WEIGHTS, LABELS, chunk_size=0), ValueError, "`chunk_size`"),
        (lambda: jaxact.OnlineSoftmax.empty(3).normalize(X), ValueError, "one value per row"),
        (lambda: jaxact.OnlineSoftmax.empty(2).merge(X), TypeError, "from_logits"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
