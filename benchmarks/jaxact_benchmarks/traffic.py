"""The bytes that a compiled GPU program moves through device memory."""

from collections.abc import Sequence
from typing import Any

from jaxact_benchmarks import hlo
from jaxact_benchmarks.offline_gpu import MachineCode, mosaic_calls

_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


def bytes_moved(compiled: Any, kernels: Sequence[MachineCode]) -> int:
    """Each fusion or kernel reads its operands and writes its results. Caches are not counted.

    A Mosaic kernel reads its operands once for each of its loops that loads, and a gather reads
    only what it picks.
    """
    computations = hlo.computations(compiled.as_text())
    sizes = {
        each.name: sum(result.bytes for result in each.results) for each in computations["ENTRY"]
    }
    reads = {call.name: k.reads for call, k in zip(mosaic_calls(compiled), kernels, strict=True)}
    total = 0
    for instruction in computations["ENTRY"]:
        if instruction.opcode in _FREE:
            continue
        fused = {each.opcode for each in computations.get(instruction.called or "", [instruction])}
        written, read = (
            sizes[instruction.name],
            sum(map(sizes.__getitem__, set(instruction.operands))),
        )
        if "gather" in fused and "reduce" not in fused and written * 20 < read:
            read = written
        total += read * reads.get(instruction.name, 1) + written
    return total
