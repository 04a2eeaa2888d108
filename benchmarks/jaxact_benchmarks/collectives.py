"""What crosses between devices, read from the compiled program.

Run as a module, it reports a vocabulary-parallel loss step on 2 to 8 CPU devices.
"""

import functools
import math
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxact
from jaxact_benchmarks import hlo
from jaxact_benchmarks.report import table

_KINDS = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")
TOKENS, CLASSES = 8192, 131072


class Collective(NamedTuple):
    kind: str
    elements: int
    bytes: int


def collectives(compiled: Any) -> list[Collective]:
    """One entry for each array that a collective returns on each device."""
    return [
        Collective(instruction.opcode.removesuffix("-start"), array.elements, array.bytes)
        for computation in hlo.computations(compiled.as_text()).values()
        for instruction in computation
        if instruction.opcode.removesuffix("-start") in _KINDS
        for array in instruction.results
    ]


def bytes_sent(compiled: Any) -> float:
    """What one device sends around a ring, counting each trip of every loop."""
    computations = hlo.computations(compiled.as_text())

    def of_computation(name: str) -> float:
        sizes = {each.name: sum(r.bytes for r in each.results) for each in computations[name]}
        total = 0.0
        for each in computations[name]:
            if each.opcode == "while":
                (body,) = re.findall(r"body=%?([\w.-]+)", each.attributes)
                (trips,) = re.findall(r'"known_trip_count":{"n":"(\d+)"', each.attributes)
                total += int(trips) * of_computation(body)
            elif branches := re.search(r"branch_computations=\{(.*?)\}", each.attributes):
                total += max(map(of_computation, re.findall(r"[\w.-]+", branches[1])))
            elif each.called:
                total += of_computation(each.called)
            elif (kind := each.opcode.removesuffix("-start")) in _KINDS:
                others = _group_size(each.attributes) - 1
                share = others / (others + 1)
                factor = {"all-gather": others, "all-reduce": 2 * share, "collective-permute": 1}
                total += factor.get(kind, share) * sum(map(sizes.__getitem__, each.operands))
        return total

    return of_computation("ENTRY")


def _group_size(attributes: str) -> int:
    """XLA writes the groups as a mesh and its axes, as a shape, or as lists."""
    if mesh := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", attributes):
        return math.prod(
            int(n) for axis, n in re.findall(r"('\w+')=(\d+)", mesh[1]) if axis in mesh[2]
        )
    if shape := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
        return int(shape[1])
    listed = re.search(r"replica_groups=\{\{(.*?)\}", attributes)
    return len(listed[1].split(",")) if listed else 1


def _bytes_crossing(library: Any, count: int, kind: AxisType, spec: PartitionSpec) -> int | str:
    mesh = jax.make_mesh((count,), ("x",), (kind,), devices=jax.devices("cpu")[:count])
    logits = jax.ShapeDtypeStruct(
        (TOKENS, CLASSES), jnp.float32, sharding=NamedSharding(mesh, spec)
    )
    labels = jax.ShapeDtypeStruct(
        (TOKENS,), jnp.int32, sharding=NamedSharding(mesh, PartitionSpec(spec[0]))
    )

    def step(logits: jax.Array, labels: jax.Array) -> Any:
        loss = functools.partial(library.softmax_cross_entropy_with_integer_labels, labels=labels)
        losses, pullback = jax.vjp(loss, logits)
        return losses, pullback(losses)

    try:
        with jax.set_mesh(mesh):
            compiled = jax.jit(step).lower(logits, labels).compile()
    except Exception:
        if library is jaxact:
            raise
        return "raises"
    return sum(each.bytes for each in collectives(compiled))


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    rows = [
        {"sharded": name, "mesh": kind.name, "library": library.__name__}
        | {f"{count} devices": _bytes_crossing(library, count, kind, spec) for count in (2, 4, 8)}
        for name, spec in [
            ("rows", PartitionSpec("x", None)),
            ("classes", PartitionSpec(None, "x")),
        ]
        for kind in (AxisType.Explicit, AxisType.Auto)
        for library in (jaxact, optax)
    ]
    print(f"Bytes in collectives per device and step, float32 [{TOKENS}, {CLASSES}] (compiled)")
    print(table(rows))


if __name__ == "__main__":
    main()
