"""A seeded search that crosses function, option, special value, layout and route.

Values, gradients and Hessian-vector products are compared with float64 element by element. Each
may be off by a few times what one float32 ULP in the ordinary inputs would change.

JAXACT_SEARCH_ROUNDS=100 makes it a long search, over every pair of layout and route.
"""

import functools
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import reference
from support import EPS, ON_ACCELERATOR, f64, library, quick_jit, tuned

ROUNDS = int(os.environ.get("JAXACT_SEARCH_ROUNDS", "1"))
ROWS, WIDTH, MIN = 512, 32, float(np.finfo("float32").min)
KERNEL = "pallas" if ON_ACCELERATOR else "llvm"
LAYOUTS = [("whole", KERNEL), ("parts", KERNEL), ("shards", "xla"), ("broadcast", "xla")]
if ROUNDS > 1:
    LAYOUTS = list(itertools.product(["whole", "parts", "shards", "broadcast"], ["xla", KERNEL]))

FUNCTIONS = {
    "softmax": lambda lib, d, x, t: lib.softmax(x, where=d["where"], temperature=t),
    "log_softmax": lambda lib, d, x, t: lib.log_softmax(x, where=d["where"], temperature=t),
    "capped_softmax_with_sink": lambda lib, d, x, t, cap, sink: lib.softmax(
        x, where=d["where"], temperature=t, soft_cap=cap, sink=sink
    ),
    "logmeanexp": lambda lib, d, x: lib.logmeanexp(x, -1, d["where"]),
    "focal_loss": lambda lib, d, x, gamma: lib.softmax_focal_loss(
        x, d["labels"], where=d["where"], gamma=gamma
    ),
    "logsumexp": lambda lib, d, x, b: lib.logsumexp(x, -1, b, where=d["where"]),
    "dense_loss": lambda lib, d, x, y: lib.softmax_cross_entropy(x, y, where=d["where"]),
    "label_loss": lambda lib, d, x, t, cap, share, z: lib.softmax_cross_entropy_with_integer_labels(
        x,
        d["labels"],
        where=d["where"],
        temperature=t,
        soft_cap=cap,
        label_smoothing=share,
        z_loss=z,
    ),
    "log_prob_and_entropy": lambda lib, d, x, t: lib.log_prob_and_entropy(
        x, d["labels"], where=d["where"], temperature=t
    ),
    "kl": lambda lib, d, x, other, t: lib.softmax_kl_divergence(
        x, other, where=d["where"], temperature=t
    ),
    "js": lambda lib, d, x, other, t, beta: lib.softmax_js_divergence(
        x, other, where=d["where"], beta=beta, temperature=t
    ),
}


def argument_names(name):
    code = FUNCTIONS[name].__code__
    return code.co_varnames[2 : code.co_argcount]


def logits(random):
    """Rows of several spreads, with special values in single classes or in a whole half."""
    x = random.normal(size=(ROWS, WIDTH)) * random.choice([0.01, 1, 5], (ROWS, 1))
    x = np.where(random.random((ROWS, 1)) < 0.2, x.round(), x)  # ties
    x[np.arange(ROWS), random.integers(WIDTH, size=ROWS)] += random.choice([0, 15], ROWS)
    halves = (random.random((ROWS, 2)) < 0.25).repeat(WIDTH // 2, 1)
    hit = halves | (random.random((ROWS, WIDTH)) < random.choice([0, 0.1, 0.9], (ROWS, 1)))
    return np.where(hit, random.choice([MIN, -1e9, -np.inf], (ROWS, 1)), x)


def draw(name, seed):
    """The constant data, and the arguments to differentiate."""
    random = np.random.default_rng(seed)

    def per_row(*choices):
        return random.choice(choices, (ROWS, 1))

    x, where = logits(random), random.random((ROWS, WIDTH)) < per_row(1, 1, 0.7, 0.1)
    best = np.where(where, x, -np.inf).argmax(-1)
    garbage = np.where(where, x, per_row(np.nan, np.inf, 0))
    sparse = random.random((ROWS, WIDTH)) < 0.5
    available = {
        "x": garbage,
        "other": np.where((x < -1e8) | (np.arange(WIDTH) == best[:, None]), x, logits(random)),
        "b": sparse * 10 ** (random.uniform(-1, 1, (ROWS, WIDTH)) * per_row(1, 12)),
        "y": sparse * random.random((ROWS, WIDTH)) * (x > -1e8),
        "t": per_row(1, 1, 0.25, 3, 1e-3, 1e3),
        "cap": per_row(2, 30, 1e4),
        "share": per_row(0, 0.1, 1),
        "z": per_row(0, 1e-2),
        "gamma": np.resize([0, 0.5, 2, 5], (ROWS, 1)),
        "sink": np.resize([0.3, -20, 12, -1e9, 2.5], (ROWS, 1)),
        "beta": np.resize([0.5, 0.1, 0.999, 1e-4], (ROWS, 1)),
    }
    labels = np.where(random.random(ROWS) < 0.5, best, random.integers(-1, WIDTH, ROWS))
    on_minus_infinity = x[np.arange(ROWS), labels] == -np.inf  # an infinite loss has no digits
    labels = np.where(on_minus_infinity, -1, labels)
    # Capped logits are rounded to float32, which a cold row in the flat of the tanh would show.
    available["cap"] = np.where(available["t"] < 0.01, 1e4, available["cap"])
    # Beside a logsumexp of 1e4, z-loss's second derivative in the cap keeps only a few digits.
    is_huge = (available["t"] < 0.01) | (np.where(where, x, -np.inf).max(1, keepdims=True) < -1e8)
    available["z"] = np.where(is_huge, 0, available["z"])
    rows = np.arange(ROWS)
    poisoned = (random.random(ROWS) < 0.05) & where[rows, best] & (x[rows, best] > -np.inf)
    labels = np.where(poisoned, best, labels)
    garbage[poisoned, best[poisoned]] = random.choice([np.nan, np.inf], poisoned.sum())
    available["b"][poisoned, best[poisoned]] = 1
    arguments = [available[each].astype("float32") for each in argument_names(name)]
    return {"where": where, "labels": labels.astype("int32"), "poisoned": poisoned}, arguments


def derivatives(function, data, arguments, directions, weights):
    """The outputs, the gradient of their weighted sum, and that gradient's change."""

    def total(arguments):
        outputs = jax.tree.leaves(function(data, *arguments))
        terms = [
            jnp.where(jnp.abs(output) < 1e38, output, 0.0)
            * (weights if output.shape[-1] == WIDTH else weights[..., i])
            for i, output in enumerate(outputs)
        ]
        return sum(term.sum() for term in terms), outputs

    (gradients, outputs), (changes, _) = jax.jvp(
        jax.grad(total, has_aux=True), (arguments,), (directions,)
    )
    return outputs, gradients, changes


@functools.cache
def in_float64(name):
    return quick_jit(functools.partial(derivatives, functools.partial(FUNCTIONS[name], reference)))


@functools.lru_cache(1)
def problem(name, seed):
    """The inputs, the true results, and the errors allowed in them."""
    (data, arguments), random = draw(name, seed), np.random.default_rng(seed + 1)
    names = argument_names(name)
    is_logits = [each in ("x", "other") for each in names]
    directions = [
        random.uniform(-1, 1, argument.shape) * (1 if plain else argument)
        for argument, plain in zip(arguments, is_logits, strict=True)
    ]
    inputs = jax.tree.map(
        np.float32, (arguments, directions, random.uniform(0.5, 1, (ROWS, WIDTH)))
    )
    temperature = arguments[names.index("t")] if "t" in names else 1.0

    def noise(array):
        return EPS * random.uniform(-1, 1, array.shape) * (np.abs(array) < 1e8)

    def nudged():
        arguments, *others = jax.tree.map(lambda array: f64(array) * (1 + noise(array)), inputs)
        # A logit is worth no more than an ULP of its probability.
        pairs = zip(arguments, is_logits, strict=True)
        return [each + plain * temperature * noise(each) for each, plain in pairs], *others

    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        true, *moved = (
            jax.device_get(in_float64(name)(data, *each))
            for each in [jax.tree.map(f64, inputs), *(nudged() for _ in range(8))]
        )

    def allowance(true, *moved):
        sensitivity = np.abs(np.array(moved) - true).max(0)
        of_float64 = 1e-12 * (1 + 1 / (temperature if true.ndim == 2 else np.squeeze(temperature)))
        return 32 * (EPS * np.abs(true) + sensitivity) + of_float64

    outputs, gradients, changes = jax.tree.map(allowance, true, *moved)
    # A second derivative is a difference of terms as large as the first, over the temperature.
    changes = [c + g * (1 + 1 / temperature) for c, g in zip(changes, gradients, strict=True)]
    # Ties between special values are not nudged, nor are saturated logits moved by it. Either
    # adds equal terms of both signs.
    all_special = np.where(data["where"], arguments[0], -np.inf).max(1, keepdims=True) < -1e8
    for order, part in enumerate((gradients, changes), 1):
        for i, each in enumerate(names):
            size = arguments[names.index("cap")] if order == 2 and "cap" in names else 1
            has_ties = all_special | (each == "cap")
            part[i] += has_ties * 32 * EPS * size * (1 + 1 / temperature) ** order
    if "cap" in names:  # no nudge moves a saturated logit, yet its rounding shows in "t"
        cap = arguments[names.index("cap")]
        for part in (gradients, changes):
            part[names.index("t")] += (cap <= 30) * 2 * EPS * cap / temperature**2
    if "share" in names:  # its gradient is the difference of two losses
        for part in (gradients, changes):
            part[names.index("share")] += 8 * EPS * (np.log(WIDTH) + np.abs(true[0][0])[:, None])
    if "t" in names:  # its second derivative sums those of the logits
        changes[names.index("t")] += np.nansum(changes[0], 1, keepdims=True)
    return (data, *inputs), true, (outputs, gradients, changes)


def laid_out(layout, function, inputs):
    if layout == "shards":
        mesh = jax.make_mesh((2,), ("classes",), devices=jax.devices("cpu")[:2])
        specs = jax.tree.map(
            lambda a: PartitionSpec(*[{WIDTH: "classes"}.get(n) for n in a.shape]), inputs
        )
        data, arguments, directions, _ = jax.device_put(
            inputs, jax.tree.map(lambda s: NamedSharding(mesh, s), specs)
        )
        return function, (data, arguments, directions, inputs[-1])
    if layout == "broadcast":

        def twice(data, x, *others):
            def copy(array):
                return jnp.stack([array] * 2) if array.shape[-1] != 1 else array[None]

            shared = {"where": data["where"][None], "labels": copy(data["labels"])}
            outputs = function(shared, x[None], *map(copy, others))
            return jax.tree.map(lambda output: output[-1], outputs)

        return twice, inputs
    return function, inputs


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("layout", "route"), LAYOUTS)
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.one_in(5 if ROUNDS == 1 else 1)
def test_against_float64(name, layout, route):
    ours, step = functools.partial(FUNCTIONS[name], library(implementation=route)), None
    for seed in range(ROUNDS):
        inputs, true, allowed = problem(name, seed)
        function, placed = laid_out(layout, ours, inputs)
        step = step or quick_jit(functools.partial(derivatives, function))
        with tuned(**({"whole_elements": 16, "part_elements": 16} if layout == "parts" else {})):
            found = step(*placed)
        poisoned = inputs[0]["poisoned"]
        assert not np.isfinite(f64(found[0][0])[poisoned].reshape(poisoned.sum(), -1).sum(1)).any()
        for (path, got), want, limit in zip(
            jax.tree.leaves_with_path(found), *map(jax.tree.leaves, (true, allowed)), strict=True
        ):
            is_judged = np.abs(want) < 1e30  # the reference is finite, and far from overflow
            is_judged[poisoned] = False
            assert is_judged.mean() > 0.4
            wrong = np.argwhere(is_judged & ~(np.abs(f64(got) - want) <= limit))
            for index in map(tuple, wrong[:1]):
                row = [argument[index[0]] for argument in inputs[1]]
                pytest.fail(
                    f"Seed {seed}, result {jax.tree_util.keystr(path)}: {len(wrong)} wrong, such "
                    f"as {f64(got)[index]} for {want[index]} at {index}, from {row}"
                )
