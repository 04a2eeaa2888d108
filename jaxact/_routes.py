"""Which route a row operation takes, and why."""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jaxact._operation import Operation
from jaxact_kernels.cpu import ffi
from jaxact_kernels.gpu.plan import MAX_WIDTH, SHARED_MEMORY
from jaxact_kernels.launch import DTYPES

# The narrowest rows for which "auto" takes the GPU kernel; docs/kernels.md has the evidence.
_HOPPER_WIDTHS = {
    "softmax": 32768,
    "softmax backward": 1024,
    "log_softmax": 512,
    "logsumexp": 32768,
    "OnlineSoftmax": 32768,
    "entropy": 512,
    "log_prob_and_entropy": 512,
    "softmax_cross_entropy": 1024,
    "softmax_cross_entropy_with_integer_labels": 1024,
    "softmax_kl_divergence": 512,
    "linear_softmax_cross_entropy": 1024,
    "linear_log_prob_and_entropy": 1024,
}
# By compute capability. A chip with no entry, and so every TPU, takes XLA.
SELECTION = dict.fromkeys(("9.0", "10.0", "12.0"), _HOPPER_WIDTHS)

_GPU_JAX_VERSION = (0, 11, 2)
_NATIVE = {"cpu": "llvm", "cuda": "pallas_gpu", "tpu": "pallas_tpu"}
_LEAST_CPU_ELEMENTS = 300


class Target(NamedTuple):
    """What a program is being compiled for."""

    platform: str
    capability: str | None  # of a GPU; unknown under `jax.export`
    auto_partitioned: bool  # XLA, and not the types, decides how arrays are split over devices
    exported: bool


class Route(NamedTuple):
    name: str  # "xla", "llvm", "pallas_gpu", "pallas_tpu", "interpret_gpu" or "interpret_tpu"
    reason: str


def choose(operation: Operation, operands: Sequence[ShapedArray], target: Target) -> Route:
    """The route, or an error if the call insists on a kernel that cannot take it."""
    asked, strict = operation.call.request
    if asked == "xla":
        return Route("xla", "requested")
    if operation.transposed:
        return Route("xla", "forward-mode tangents have no kernel")
    native = _NATIVE.get(target.platform)
    route = {"auto": native, "pallas": None if native == "llvm" else native}.get(asked, asked)
    shape = jnp.broadcast_shapes(*(operand.shape for operand in operands))
    obstacle = _chip_obstacle(route, target) or _operand_obstacle(route, operands, shape, operation)
    if obstacle and strict:
        raise ValueError(
            f"{operation.call.name} cannot use implementation={asked!r}: {obstacle}. "
            'implementation="auto" accepts every input.'
        )
    if obstacle:
        return Route("xla", obstacle)
    if asked == "auto":
        return _selected(operation, shape, target)
    return Route(str(route), "requested")


def _chip_obstacle(route: str | None, target: Target) -> str | None:
    if route is None:
        return (
            f"there is no Pallas kernel for {target.platform} "
            '("interpret_gpu" and "interpret_tpu" run the kernels anywhere, slowly)'
        )
    if route == "llvm" and (obstacle := _cpu_obstacle(target)):
        return obstacle
    if route.endswith("gpu") and jax.__version_info__ < _GPU_JAX_VERSION:
        needed = ".".join(map(str, _GPU_JAX_VERSION))
        return f"the GPU kernels need JAX {needed} or later, and this is {jax.__version__}"
    if route.endswith("gpu") and target.capability not in (None, *SHARED_MEMORY):
        known = ", ".join(SHARED_MEMORY)
        return f"the GPU kernels need compute capability {known}, and this is {target.capability}"
    if target.auto_partitioned:
        return (
            "on Auto mesh axes a kernel would gather its input "
            "(wrap the call in jax.shard_map, or make the axes Explicit)"
        )
    return None


def _cpu_obstacle(target: Target) -> str | None:
    if target.platform != "cpu":
        return f"the CPU kernel cannot run on {target.platform}"
    if target.exported:
        return "an exported program may run in a process that lacks the CPU kernel"
    if sys.platform == "win32":
        return "the CPU kernel needs Linux or macOS"
    if (major := ffi.installed_version()[0]) != ffi.KNOWN_MAJOR_VERSION:
        return f"the CPU kernel speaks version {ffi.KNOWN_MAJOR_VERSION} of XLA's FFI, not {major}"
    return None


def _operand_obstacle(
    route: str | None, operands: Sequence[ShapedArray], shape: tuple[int, ...], operation: Operation
) -> str | None:
    dtypes = [*DTYPES, jnp.float64] if route == "llvm" else DTYPES
    for operand in operands:
        if jnp.issubdtype(operand.dtype, jnp.floating) and operand.dtype not in dtypes:
            names = ", ".join(jnp.dtype(each).name for each in dtypes)
            return f"the kernel takes {names}, and not {operand.dtype}"
    if operation.program.maxima and route != "llvm":
        return f"there is no Pallas kernel for {operation.call.name}"
    if any(map(jax.export.is_symbolic_dim, shape)):
        return "the kernels need a shape that is not symbolic"
    if 0 in shape:
        return "the input is empty"
    width = math.prod(shape[axis] for axis in operation.call.axes)
    if width > MAX_WIDTH:
        return f"the kernels take at most {MAX_WIDTH} columns"
    if route != "llvm" and math.prod(shape) // width > MAX_WIDTH:
        return f"the Pallas kernels take at most {MAX_WIDTH} rows"
    return None


def _selected(operation: Operation, shape: tuple[int, ...], target: Target) -> Route:
    if target.platform == "cpu":
        if math.prod(shape) < _LEAST_CPU_ELEMENTS:
            return Route("xla", f"under {_LEAST_CPU_ELEMENTS} elements, XLA is as fast")
        return Route("llvm", f"from {_LEAST_CPU_ELEMENTS} elements up, the kernel is faster")
    if target.platform == "tpu":
        return Route("xla", 'the TPU kernels have not been timed ("pallas" runs them)')
    if target.capability is None:
        return Route("xla", 'an exported program may run on any GPU ("pallas" exports the kernel)')
    if target.capability not in SELECTION:
        return Route("xla", f"no kernel is selected for compute capability {target.capability}")
    if not operation.program.reduces:
        return Route("xla", "an elementwise step moves no more bytes in XLA, where it can fuse")
    axes = [axis for axis in range(-len(shape), 0) if shape[axis] > 1]
    classes = [axis for axis in operation.call.axes if shape[axis] > 1]
    if classes != axes[len(axes) - len(classes) :]:
        return Route("xla", "the classes are not last, so a kernel would need a transposed copy")
    widths = SELECTION[target.capability]
    least = widths.get(operation.name, widths[operation.call.name])
    if math.prod(shape[axis] for axis in classes) < least:
        return Route("xla", f"under {least} columns, XLA's fusion serves better")
    return Route("pallas_gpu", f"from {least} columns up, the kernel moves fewer bytes than XLA")
