"""From a kernel's description to machine code, registered with XLA under a name of its content."""

import ctypes
import functools
import hashlib
from typing import Any, NamedTuple

import jax
import llvmlite.binding as llvm
from llvmlite import ir

from jaxact_kernels.cpu.handler import define_handler
from jaxact_kernels.cpu.panel import Buffer, ScratchSize
from jaxact_kernels.cpu.plan import Walk
from jaxact_kernels.cpu.processor import Processor, host
from jaxact_kernels.cpu.segment_tasks import SegmentWalk, define_segment_tasks
from jaxact_kernels.cpu.steps import Steps
from jaxact_kernels.cpu.tasks import define_tasks

_HANDLER = "jaxact_handler"


class Description(NamedTuple):
    """All that the code depends on."""

    title: str
    steps: Steps
    walk: Walk | SegmentWalk
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    processor: Processor


class Kernel(NamedTuple):
    name: str
    address: int
    scratch: ScratchSize


def generate(description: Description) -> tuple[str, str, ScratchSize]:
    """The handler's name, the LLVM module as text, and the scratch memory that a thread needs."""
    title, steps, walk, inputs, outputs, processor = description
    module = ir.Module()
    module.triple = processor.triple
    define: Any = define_segment_tasks if isinstance(walk, SegmentWalk) else define_tasks
    run_tasks, scratch = define(
        module, _HANDLER + "_tasks", steps, walk, inputs, outputs, processor
    )
    per_class = [each.name not in steps.row_results for each in outputs]
    define_handler(module, _HANDLER, run_tasks, len(inputs), per_class, processor)
    text = str(module)
    # A cached XLA program finds its kernel by name, so equal names must mean equal code.
    digest = hashlib.sha256(f"{text}{processor.name}{sorted(processor.features)}".encode())
    name = f"jaxact_{title}_{digest.hexdigest()[:24]}"
    return name, text.replace(_HANDLER, name), scratch


def _machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = ",".join("+" + name for name in sorted(processor.features))
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(processor.name, features, opt=2, jit=True)


_shared_machine = functools.cache(_machine)


def machine_code(text: str, processor: Processor, as_assembly: bool = False) -> Any:
    """An object file. The generator hoists and shares values itself, so no optimiser runs first."""
    machine = _shared_machine(processor)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.data_layout = str(machine.target_data)
        module.verify()
        return machine.emit_assembly(module) if as_assembly else machine.emit_object(module)


@functools.cache
def _engine() -> Any:
    """Holds all loaded code for good, since XLA has no way to forget a handler."""
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(host()))


def address_of(symbol: str) -> int:
    """The address of a loaded function, or 0."""
    return _engine().get_function_address(symbol)


@functools.cache
def load(description: Description) -> Kernel:
    name, text, scratch = generate(description)
    if not address_of(name):
        code = machine_code(text, description.processor)
        _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
        _engine().finalize_object()
        handler = jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(address_of(name)))
        jax.ffi.register_ffi_target(name, handler, platform="cpu")
    return Kernel(name, address_of(name), scratch)
