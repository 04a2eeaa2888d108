"""Which route a row operation takes, and why."""

import enum
import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from jaxact._dispatch.operation import Operation
from jaxact_kernels.backends import Backend
from jaxact_kernels.cpu import ffi
from jaxact_kernels.gpu.plan import MAX_WIDTH, SHARED_MEMORY
from jaxact_kernels.maths.precision import KERNEL_DTYPES
from jaxact_kernels.xla import one_block

_GPU_JAX_VERSION = (0, 11, 2)
# Below this size XLA can compile a whole loop as one function, unless a kernel is called in it.
_LEAST_CPU_ELEMENTS = 300
_LEAST_GPU_COLUMNS = 1024


class Route(enum.Enum):
    """Each route's back end, and whether Pallas's interpreter runs it."""

    XLA = None, False
    LLVM = Backend.CPU, False
    PALLAS_GPU = Backend.GPU, False
    PALLAS_TPU = Backend.TPU, False
    INTERPRET_GPU = Backend.GPU, True
    INTERPRET_TPU = Backend.TPU, True

    def __init__(self, backend: Backend | None, is_interpreted: bool) -> None:
        self.backend, self.is_interpreted = backend, is_interpreted


class Target(NamedTuple):
    """What a program is being compiled for."""

    platform: str
    capabilities: frozenset[str] = frozenset()  # of the GPUs that it may run on, if known
    auto_partitioned: bool = False  # XLA, and not the types, splits the arrays over devices
    exported: bool = False


class Choice(NamedTuple):
    route: Route
    reason: str


def choose(operation: Operation, operands: Sequence[ShapedArray], target: Target) -> Choice:
    """The route, or an error if the call insists on a kernel that cannot take it."""
    request = operation.call.request
    route = _requested_route(request.implementation, target.platform)
    if route is Route.XLA:
        return Choice(route, "requested")
    if operation.transposed:
        return Choice(Route.XLA, "forward-mode tangents have no kernel")
    shape = operation.shape(operands)
    obstacle = _chip_obstacle(route, target) or _operand_obstacle(route, operands, shape, operation)
    if obstacle and request.is_strict:
        raise ValueError(
            f"{operation.call.function.name} cannot use implementation={request.implementation!r}: "
            f'{obstacle}. implementation="auto" accepts every input.'
        )
    if obstacle or route is None:
        return Choice(Route.XLA, str(obstacle))
    if request.implementation != "auto":
        return Choice(route, "requested")
    if route is Route.LLVM:
        return _on_cpu(operation, shape)
    if route is Route.PALLAS_GPU:
        return _on_gpu(operation, shape, target)
    return Choice(Route.XLA, 'the TPU kernels have not been timed ("pallas" runs them)')


def _requested_route(implementation: str, platform: str) -> Route | None:
    pallas = {"cuda": Route.PALLAS_GPU, "tpu": Route.PALLAS_TPU}.get(platform)
    return {
        "auto": Route.LLVM if platform == "cpu" else pallas,
        "xla": Route.XLA,
        "llvm": Route.LLVM,
        "pallas": pallas,
        "interpret_gpu": Route.INTERPRET_GPU,
        "interpret_tpu": Route.INTERPRET_TPU,
    }[implementation]


def _chip_obstacle(route: Route | None, target: Target) -> str | None:
    if route is None:
        return (
            f"there is no Pallas kernel for {target.platform} "
            '("interpret_gpu" and "interpret_tpu" run the kernels anywhere, slowly)'
        )
    if route is Route.LLVM and (obstacle := _cpu_obstacle(target)):
        return obstacle
    if route.backend is Backend.GPU and jax.__version_info__ < _GPU_JAX_VERSION:
        needed = ".".join(map(str, _GPU_JAX_VERSION))
        return f"the GPU kernels need JAX {needed} or later, and this is {jax.__version__}"
    if route is Route.PALLAS_GPU and (obstacle := _gpu_obstacle(target)):
        return obstacle
    if target.auto_partitioned:
        return (
            "on Auto mesh axes a kernel would gather its input "
            "(wrap the call in jax.shard_map, or make the axes Explicit)"
        )
    return None


def _gpu_obstacle(target: Target) -> str | None:
    found, known = (", ".join(each) for each in (sorted(target.capabilities), SHARED_MEMORY))
    if len(target.capabilities) > 1:
        return f"a kernel suits one compute capability, and these GPUs have {found}"
    if not target.capabilities <= set(SHARED_MEMORY):
        return f"the GPU kernels need compute capability {known}, and this is {found}"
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
    route: Route | None,
    operands: Sequence[ShapedArray],
    shape: tuple[int, ...],
    operation: Operation,
) -> str | None:
    dtypes = [*KERNEL_DTYPES, jnp.float64] if route is Route.LLVM else KERNEL_DTYPES
    for operand in operands:
        if jnp.issubdtype(operand.dtype, jnp.floating) and operand.dtype not in dtypes:
            names = ", ".join(jnp.dtype(each).name for each in dtypes)
            return f"the kernel takes {names}, and not {operand.dtype}"
    if (operation.program.maxima or operation.call.segments) and route is not Route.LLVM:
        return f"there is no Pallas kernel for {operation.call.function.name}"
    if any(map(jax.export.is_symbolic_dim, shape)):
        return "the kernels need a shape that is not symbolic"
    if 0 in shape:
        return "the input is empty"
    width = math.prod(shape[axis] for axis in operation.call.axes)
    if width > MAX_WIDTH:
        return f"the kernels take at most {MAX_WIDTH} columns"
    if route is not Route.LLVM and math.prod(shape) // width > MAX_WIDTH:
        return f"the Pallas kernels take at most {MAX_WIDTH} rows"
    return None


def _on_cpu(operation: Operation, shape: tuple[int, ...]) -> Choice:
    if operation.call.request.is_eager:
        return Choice(Route.LLVM, "in an eager call the kernel is faster at any size")
    if math.prod(shape) < _LEAST_CPU_ELEMENTS:
        return Choice(Route.XLA, f"under {_LEAST_CPU_ELEMENTS} elements, XLA is faster in a loop")
    return Choice(Route.LLVM, f"from {_LEAST_CPU_ELEMENTS} elements up, the CPU kernel is faster")


def _on_gpu(operation: Operation, shape: tuple[int, ...], target: Target) -> Choice:
    call, program = operation.call, operation.program
    if target.exported:
        reason = 'an exported program may run on any GPU ("pallas" exports the kernel)'
        return Choice(Route.XLA, reason)
    if not (call.request.is_eager or call.function.makes_logits):
        return Choice(Route.XLA, "in a traced program, XLA fuses it with its neighbours")
    if not program.reduces:
        reason = "an elementwise step moves no more bytes in XLA, where it can fuse"
        return Choice(Route.XLA, reason)
    axes = [axis for axis in range(-len(shape), 0) if shape[axis] > 1]
    classes = [axis for axis in call.axes if shape[axis] > 1]
    if classes != axes[len(axes) - len(classes) :]:
        reason = "the classes are not last, so a kernel would need a transposed copy"
        return Choice(Route.XLA, reason)
    width = math.prod(shape[axis] for axis in classes)
    if width <= one_block.MOST_COLUMNS and program.revisits_rows:
        reason = f"up to {one_block.MOST_COLUMNS} columns, XLA reads each row only once"
        return Choice(Route.XLA, reason)
    if width < _LEAST_GPU_COLUMNS:
        return Choice(Route.XLA, f"under {_LEAST_GPU_COLUMNS} columns, a kernel's lanes lie idle")
    return Choice(Route.PALLAS_GPU, "nothing could fuse with it, and the kernel does less work")
