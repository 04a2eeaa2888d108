"""Each row function, plain and with all its options, as `case(library, data, *arguments)`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from support import integers, library, normal, uniform


class Data(NamedTuple):
    labels: jnp.ndarray
    where: jnp.ndarray


def inputs(name, shape, dtype="float32"):
    """The constant data, and the floating arguments that the case takes."""
    *rows, width = shape
    labels, where = np.array(integers(1, rows, width)), np.array(uniform(2, shape)) > 0.3
    labels.reshape(-1)[1:2], where[..., 0] = -100, True
    available = {
        "x": normal(3, shape, dtype),
        "other": normal(4, shape, dtype),
        "positive": uniform(5, shape, dtype, 0.1, 1.0),
        "t": uniform(6, (*rows, 1), low=0.7, high=2.0),
        "cap": jnp.float32(6.0),
        "share": jnp.float32(0.125),
        "sink": normal(8, (*rows, 1)) + 5,
        "z": jnp.float32(0.01),
        "by_class": uniform(7, (width,), low=0.5, high=2.0),
    }
    code = CASES[name].__code__
    return jax.device_put(Data(labels, where)), [
        available[each] for each in code.co_varnames[2 : code.co_argcount]
    ]


def _all_label_options(lib, d, x, t, cap, share, z, by_class):
    return lib.softmax_cross_entropy_with_integer_labels(
        x,
        d.labels,
        where=d.where,
        label_smoothing=share,
        z_loss=z,
        class_weights=by_class,
        temperature=t,
        soft_cap=cap,
    )


def _all_dense_options(lib, d, x, positive, t, cap, share, z, by_class):
    return lib.softmax_cross_entropy(
        x,
        positive,
        where=d.where,
        label_smoothing=share,
        z_loss=z,
        class_weights=by_class,
        temperature=t,
        soft_cap=cap,
    )


CASES = {
    "softmax": lambda lib, d, x: lib.softmax(x),
    "softmax+options": lambda lib, d, x, t, cap, sink: lib.softmax(
        x, where=d.where, temperature=t, soft_cap=cap, sink=sink
    ),
    "log_softmax": lambda lib, d, x: lib.log_softmax(x),
    "log_softmax+options": lambda lib, d, x, t, cap: lib.log_softmax(
        x, where=d.where, temperature=t, soft_cap=cap
    ),
    "logsumexp": lambda lib, d, x: lib.logsumexp(x, -1),
    "logsumexp+options": lambda lib, d, x, positive: lib.logsumexp(
        x, -1, positive, True, where=d.where
    ),
    "dense_loss": lambda lib, d, x, positive: lib.softmax_cross_entropy(x, positive, where=d.where),
    "dense_loss+options": _all_dense_options,
    "logmeanexp": lambda lib, d, x: lib.logmeanexp(x, -1, d.where),
    "softmax_focal_loss+options": lambda lib, d, x, share, by_class: lib.softmax_focal_loss(
        x, d.labels, gamma=share, class_weights=by_class
    ),
    "label_loss": lambda lib, d, x: lib.softmax_cross_entropy_with_integer_labels(x, d.labels),
    "label_loss+options": _all_label_options,
    "entropy": lambda lib, d, x, t: lib.entropy(x, where=d.where, temperature=t),
    "log_prob_and_entropy": lambda lib, d, x, cap: lib.log_prob_and_entropy(
        x, d.labels, soft_cap=cap
    ),
    "kl": lambda lib, d, x, other, t: lib.softmax_kl_divergence(
        x, other, where=d.where, temperature=t
    ),
    "js": lambda lib, d, x, other, t, share: lib.softmax_js_divergence(
        x, other, where=d.where, beta=share, temperature=t
    ),
}


def bound(name, library, data):
    return lambda *arguments: CASES[name](library, data, *arguments)


def shaped_step(name, shape, dtype, implementation="pallas"):
    """Value and gradient of a case, and its arguments' types, for a matrix too large to make."""

    def step(data, arguments):
        outputs, pullback = jax.vjp(
            bound(name, library(implementation=implementation), data), *arguments
        )
        return outputs, pullback(jax.tree.map(jnp.sin, outputs))

    sizes = {3: shape[0], 5: shape[1], 1: 1}
    small = inputs(name, (3, 5), dtype)
    return step, jax.tree.map(
        lambda a: jax.ShapeDtypeStruct([sizes[n] for n in a.shape], a.dtype), small
    )
