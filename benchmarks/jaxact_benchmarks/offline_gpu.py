"""Compiling for an NVIDIA GPU on a machine without one, and reading the machine code.

Needs the `compile` extra. Before JAX 0.12, use one chip in each process.
"""

import collections
import contextlib
import dataclasses
import itertools
import os
import pathlib
import re
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from jaxact_benchmarks import hlo


class Chip(NamedTuple):
    kind: str
    capability: tuple[int, int]
    cores: int
    shared_memory: int
    threads_per_core: int
    bytes_per_second: float
    l2_bytes: int
    gigahertz: float


CHIPS = {
    "h100": Chip("NVIDIA H100 80GB HBM3", (9, 0), 132, 227 << 10, 2048, 3.35e12, 50 << 20, 1.98),
    "b200": Chip("NVIDIA B200", (10, 0), 148, 227 << 10, 2048, 7.67e12, 126 << 20, 1.965),
    "rtx": Chip(
        "NVIDIA RTX PRO 6000 Blackwell", (12, 0), 188, 99 << 10, 1536, 1.79e12, 128 << 20, 2.6
    ),
    "a100": Chip("NVIDIA A100-SXM4-80GB", (8, 0), 108, 163 << 10, 2048, 2.04e12, 40 << 20, 1.41),
    "a10": Chip("NVIDIA A10", (8, 6), 72, 99 << 10, 1536, 6e11, 6 << 20, 1.695),
    "l4": Chip("NVIDIA L4", (8, 9), 58, 99 << 10, 1536, 3e11, 48 << 20, 2.04),
    "t4": Chip("Tesla T4", (7, 5), 40, 64 << 10, 1024, 3.2e11, 4 << 20, 1.59),
}
_REGISTERS_PER_CORE = 65536


def devices(chip: str = "h100", count: int = 1) -> list[Any]:
    """Devices that programs can be compiled for, but not run on."""
    it = CHIPS[chip]
    major, minor = it.capability
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    description = f"""
        platform_name: "CUDA" device_description_str: "{it.kind}"
        runtime_version {{ major: 13 }} dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
          core_count: {it.cores} fpus_per_core: 128 clock_rate_ghz: {it.gigahertz}
          threads_per_warp: 32 threads_per_block_limit: 1024
          threads_per_core_limit: {it.threads_per_core}
          registers_per_core_limit: {_REGISTERS_PER_CORE}
          registers_per_block_limit: {_REGISTERS_PER_CORE}
          shared_memory_per_block: 49152 shared_memory_per_block_optin: {it.shared_memory}
          shared_memory_per_core: {it.shared_memory + 1024}
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          memory_bandwidth: {int(it.bytes_per_second)} l2_cache_size: {it.l2_bytes}
          device_memory_size: {79 << 30}
        }}"""
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{count}"
    )
    return list(topology.devices)


def placed(arguments: Any, chip: str = "h100") -> Any:
    """The arguments' shapes and dtypes, on that chip unless they lie on a mesh."""
    single = jax.sharding.SingleDeviceSharding(devices(chip)[0])
    return jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=_mesh_sharding(a) or single),
        arguments,
    )


def _mesh_sharding(argument: Any) -> Any:
    sharding = getattr(argument, "sharding", None)
    return sharding if sharding is not None and sharding.num_devices > 1 else None


@dataclasses.dataclass(frozen=True)
class MachineCode:
    """One Mosaic kernel."""

    name: str
    registers: int
    shared_bytes: int
    spilled_bytes: int
    instructions: list[str]
    loops: list[list[str]]  # the bodies that touch device memory, or else the whole kernel

    @property
    def reads(self) -> int:
        """How many of its loops load logits, which have the widest accesses."""
        loads = [sum(i.startswith("LDG.E.128") for i in loop) for loop in self.loops]
        return max(1, sum(count == max(loads) for count in loads if count))

    def loop_accesses(self) -> collections.Counter[str]:
        return collections.Counter(
            i for loop in self.loops for i in loop if i[:3] in ("LDG", "STG")
        )

    def resident_blocks(self, chip: str = "h100") -> int:
        """How many blocks of 128 threads fit on one SM at once."""
        by_registers = _REGISTERS_PER_CORE // (128 * -(-self.registers // 8) * 8)
        by_memory = (CHIPS[chip].shared_memory + 1024) // (self.shared_bytes + 1024)
        return min(by_registers, by_memory, CHIPS[chip].threads_per_core // 128)


# Mosaic compiles a kernel, and so dumps it, only once in a process.
_compiled_kernels: dict[str, MachineCode] = {}


def compile_for(
    function: Callable[..., Any], arguments: Any, chip: str = "h100"
) -> tuple[Any, list[MachineCode]]:
    """The compiled program, and the machine code of each of its `mosaic_calls`."""
    with contextlib.ExitStack() as stack:
        folder = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["MOSAIC_GPU_DUMP_TO"] = str(folder)
        stack.callback(os.environ.pop, "MOSAIC_GPU_DUMP_TO")
        compiled = jax.jit(lambda *a: function(*a)).lower(*placed(arguments, chip)).compile()
        fresh = list(map(_read, sorted(folder.glob("*.ptxas"))))
    kernels = []
    for call in mosaic_calls(compiled):
        key = re.findall(r'kernel_hash = "(.*?)", ', call.attributes)[0]
        if key not in _compiled_kernels:
            named = (k for k in fresh if re.search(f"{k.name}(?![A-Za-z])", call.attributes))
            _compiled_kernels[key] = next(named)
            fresh.remove(_compiled_kernels[key])
        kernels.append(_compiled_kernels[key])
    return compiled, kernels


def mosaic_calls(compiled: Any) -> list[hlo.Instruction]:
    instructions = itertools.chain(*hlo.computations(compiled.as_text()).values())
    return [each for each in instructions if 'custom_call_target="mosaic_gpu' in each.attributes]


def _read(path: pathlib.Path) -> MachineCode:
    log = path.read_text()
    (registers,) = re.findall(r"Used (\d+) registers", log)
    spilled = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))  # over its subroutines
    passes = path.with_suffix(".mlir-passes.log").read_text()
    shared_bytes = int(re.findall(r"dynamic_shared_memory_size %c(\d+)", passes)[0])
    instructions: list[str] = []
    labels, loops = {}, []
    for line in path.with_suffix(".sass_ctrl").read_text().splitlines():
        if label := re.match(r"\s*(\.L_\w+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.search(r"\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)(.*)", line):
            instructions.append(instruction[1])
            target = re.search(r"\.L_\w+", instruction[2])
            if instruction[1].startswith("BRA") and target and target[0] in labels:
                loops.append(instructions[labels[target[0]] :])
    loops = [
        loop for loop in loops if any(i[:3] in ("LDG", "STG") for i in loop) and "EXIT" not in loop
    ]
    return MachineCode(
        re.sub(r"_\d+$", "", path.stem),
        int(registers),
        shared_bytes,
        spilled,
        instructions,
        loops or [instructions],
    )
