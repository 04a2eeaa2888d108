"""The bytes that cross between 8 H100s in a step of the head, read from the compiled program.

Needs no GPU, only the `compile` extra.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxact
from jaxact_benchmarks import offline_gpu, report
from jaxact_benchmarks.collectives import bytes_sent

TOKENS, FEATURES, CLASSES = 65536, 2048, 131072
# The sizes of the "data" and "model" axes, and the sharding of the embedding.
LAYOUTS = {
    "data": ((8, 1), P()),
    "FSDP": ((8, 1), P(None, "data")),
    "tensor": ((1, 8), P("model")),
    "data and tensor": ((2, 4), P("model")),
    "FSDP and tensor": ((2, 4), P("model", "data")),
}


def _fused(hidden: jax.Array, embedding: jax.Array, labels: jax.Array) -> jax.Array:
    return jaxact.linear_softmax_cross_entropy(hidden, embedding.T, labels, reduction="mean")


def _materialised(hidden: jax.Array, embedding: jax.Array, labels: jax.Array) -> jax.Array:
    by_both = NamedSharding(jax.typeof(hidden).sharding.mesh, P("data", "model"))
    logits = jax.lax.with_sharding_constraint(hidden @ embedding.T, by_both)
    return optax.softmax_cross_entropy_with_integer_labels(
        logits.astype(jnp.float32), labels
    ).mean()


def mib_sent(layout: str, dtype: str, kind: AxisType | None) -> float:
    """For each device, with jaxact on that kind of mesh, or else with constrained whole logits."""
    sizes, embedding = LAYOUTS[layout]
    devices: Any = np.reshape(offline_gpu.devices(count=8), sizes)
    mesh = Mesh(devices, ("data", "model"), axis_types=(kind or AxisType.Auto,) * 2)
    shardings = [NamedSharding(mesh, spec) for spec in (P("data"), embedding, P("data"))]
    types = [((TOKENS, FEATURES), dtype), ((CLASSES, FEATURES), dtype), ((TOKENS,), "int32")]
    arguments = [
        jax.ShapeDtypeStruct(*each, sharding=s) for each, s in zip(types, shardings, strict=True)
    ]
    step = jax.jit(
        jax.grad(_fused if kind else _materialised, (0, 1)), out_shardings=tuple(shardings[:2])
    )
    return bytes_sent(step.lower(*arguments).compile()) / 2**20


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    kinds = {"optax": None, "Auto": AxisType.Auto, "Explicit": AxisType.Explicit}
    rows = [
        {"layout": layout, "dtype": dtype}
        | {name: mib_sent(layout, dtype, kind) for name, kind in kinds.items()}
        for dtype in ("float32", "bfloat16")
        for layout in LAYOUTS
    ]
    print(
        f"MiB sent by each device (compiled by JAX {jax.__version__})", report.table(rows), sep="\n"
    )


if __name__ == "__main__":
    main()
