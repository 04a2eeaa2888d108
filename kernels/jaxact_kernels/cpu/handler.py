"""The function that XLA calls, which shares a kernel's tasks among XLA's own threads.

The calling thread works too, and then waits only for tasks that another thread has begun. So a
busy pool cannot deadlock it. A helper may start after the call has returned and find nothing to
do, which is why the job lives on the heap, and the last thread to let go of it frees it.
"""

import ctypes
from collections.abc import Sequence
from ctypes import c_char, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

from llvmlite import ir

from jaxact_kernels.cpu import ffi
from jaxact_kernels.cpu.builder import I8, I32, I64, POINTER, VOID, Builder, Value
from jaxact_kernels.cpu.processor import Processor

CACHE_LINE = 64
# `run_tasks(buffers, parameters, scratch, first, stop)`
RUN_TASKS = ir.FunctionType(VOID, [POINTER, POINTER, POINTER, I64, I64])
# The call's one attribute is an array of int64: these, and then the kernel's own parameters.
Schedule = ffi.struct(
    "Schedule",
    tasks=c_int64,
    most_threads=c_int64,
    scratch_bytes=c_int64,
    row_output_bytes=c_int64,
    class_output_bytes=c_int64,
)

_Job = ffi.struct(
    "Job",
    next_task=c_int64,
    finished_tasks=c_int64,
    holders=c_int64,
    started_threads=c_int64,
    tasks=c_int64,
    threads=c_int64,
    scratch_bytes=c_int64,
    scratch=c_void_p,
    parameters=c_void_p,
    buffers=c_char * 0,
)
_TYPES = {c_int32: I32, c_int64: I64, c_size_t: I64, c_void_p: POINTER}
_HUGE_PAGE, _MADV_HUGEPAGE = 2**21, 14
_NULL = POINTER(None)


class _Struct:
    """The fields of a ctypes struct, at an address in the generated code."""

    def __init__(self, builder: Builder, layout: Any, pointer: Value) -> None:
        self._builder, self._layout, self.pointer = builder, layout, pointer

    def address(self, name: str) -> Value:
        return self._builder.offset(self.pointer, getattr(self._layout, name).offset)

    def __getitem__(self, name: str) -> Any:
        kind = dict(self._layout._fields_)[name]
        if kind in _TYPES:
            return self._builder.read(self.address(name), _TYPES[kind])
        return _Struct(self._builder, kind, self.address(name))

    def set(self, **values: Value) -> None:
        for name, value in values.items():
            self._builder.write(self.address(name), value)

    def add_atomically(self, name: str, amount: Value) -> Value:
        """The field's value before."""
        counter = self._builder.typed(self.address(name), I64)
        return self._builder.atomic_rmw("add", counter, amount, "acq_rel")

    def read_atomically(self, name: str) -> Value:
        return self._builder.load_atomic(self._builder.typed(self.address(name), I64), "acquire", 8)


def define_handler(
    module: Any,
    name: str,
    run_tasks: Any,
    inputs: int,
    outputs: Sequence[bool],
    processor: Processor,
) -> None:
    """Adds `XLA_FFI_Error* name(XLA_FFI_CallFrame*)` to the module.

    `outputs` says of each whether it has a value per class.
    """
    work = _define_work(module, run_tasks, processor)
    builder = Builder(module, name, ir.FunctionType(POINTER, [POINTER]), processor)
    frame = _Struct(builder, ffi.CallFrame, builder.function.args[0])
    _answer_metadata_query(builder, frame)

    attribute = _Struct(builder, ffi.Array, builder.read(frame["attrs"]["attrs"], POINTER))
    schedule = _Struct(builder, Schedule, attribute["data"])
    threads = _thread_count(builder, frame, schedule["most_threads"])
    job = _new_job(builder, frame, schedule, threads, inputs, len(outputs))
    if "linux" in processor.triple:
        for number, is_per_class in enumerate(outputs, inputs):
            data = builder.read(builder.offset(job.address("buffers"), 8 * number), POINTER)
            size = schedule["class_output_bytes" if is_per_class else "row_output_bytes"]
            _ask_for_huge_pages(builder, data, size)

    def call_helper(_: Value, earlier_error: Value) -> Value:
        before = builder.block
        with builder.if_then(_is_null(builder, earlier_error)):
            job.add_atomically("holders", I64(1))
            task = builder.bitcast(work, POINTER)
            error = _call_api(
                builder, frame, "ThreadPool_Schedule", ctx=frame["ctx"], task=task, data=job.pointer
            )
            refused = builder.not_(_is_null(builder, error))
            job.add_atomically("holders", builder.sext(refused, I64))
            asked = builder.block
        either = builder.phi(POINTER)
        either.add_incoming(earlier_error, before)
        either.add_incoming(error, asked)
        return either

    # After an error the work still has to end, since other helpers may be using the buffers.
    error = builder.loop(1, threads, 1, call_helper, _NULL)
    builder.call(work, [job.pointer])
    _wait(builder, job)
    _let_go(builder, job)
    builder.ret(error)


def _is_null(builder: Builder, pointer: Value) -> Value:
    return builder.icmp_unsigned("==", pointer, _NULL)


def _on_stack(builder: Builder, size: int) -> Value:
    with builder.goto_block(builder.function.entry_basic_block):
        builder.position_at_start(builder.block)
        return builder.bitcast(builder.alloca(I64, -(-size // 8)), POINTER)


def _call_api(builder: Builder, frame: _Struct, name: str, **fields: Value) -> Value:
    """The error that the API function returns, or null."""
    size = ctypes.sizeof(ffi.ARGUMENTS[name])
    arguments = _Struct(builder, ffi.ARGUMENTS[name], _on_stack(builder, size))
    arguments.set(struct_size=I64(size), extension_start=_NULL, **fields)
    function = _Struct(builder, ffi.Api, frame["api"])[name]
    signature = ir.FunctionType(POINTER, [POINTER])
    return builder.call(builder.typed(function, signature), [arguments.pointer])


def _answer_metadata_query(builder: Builder, frame: _Struct) -> None:
    """XLA calls a new handler once, with an extension, to ask which version it speaks."""
    extension = _Struct(builder, ffi.MetadataExtension, frame["extension_start"])
    with builder.if_then(builder.not_(_is_null(builder, extension.pointer))):
        kind = extension["extension_base"]["type"]
        with builder.if_then(builder.icmp_signed("==", kind, I32(ffi.METADATA_EXTENSION))):
            metadata = _Struct(builder, ffi.Metadata, extension["metadata"])
            major, minor = ffi.installed_version()
            metadata["api_version"].set(
                struct_size=I64(ctypes.sizeof(ffi.ApiVersion)),
                extension_start=_NULL,
                major_version=I32(major),
                minor_version=I32(minor),
            )
            metadata.set(traits=I32(0))
            builder.ret(_NULL)


def _thread_count(builder: Builder, frame: _Struct, most: Value) -> Value:
    count = _on_stack(builder, 8)
    builder.write(count, I64(1))
    with builder.if_then(builder.icmp_signed(">", most, I64(1))):
        error = _call_api(
            builder, frame, "ThreadPool_NumThreads", ctx=frame["ctx"], num_threads=count
        )
        with builder.if_then(builder.not_(_is_null(builder, error))):
            builder.ret(error)
    threads = builder.least(builder.read(count, I64), most)
    return builder.select(builder.icmp_signed("<", threads, I64(1)), I64(1), threads)


def _new_job(
    builder: Builder, frame: _Struct, schedule: _Struct, threads: Value, inputs: int, outputs: int
) -> _Struct:
    """The job, its table of buffers and each thread's scratch memory, in one allocation."""
    head_bytes = ctypes.sizeof(_Job) + 8 * (inputs + outputs) + 2 * CACHE_LINE
    size = builder.add(builder.mul(threads, schedule["scratch_bytes"]), I64(head_bytes))
    job = _Struct(builder, _Job, builder.call_named("malloc", POINTER, size))
    with builder.if_then(_is_null(builder, job.pointer)):
        message = _text(builder, "jaxact's CPU kernel could not allocate its scratch memory")
        code = I32(ffi.RESOURCE_EXHAUSTED)
        builder.ret(_call_api(builder, frame, "Error_Create", message=message, errc=code))

    misalignment = builder.and_(builder.ptrtoint(job.pointer, I64), I64(CACHE_LINE - 1))
    scratch_offset = builder.sub(I64(head_bytes // CACHE_LINE * CACHE_LINE), misalignment)
    job.set(
        next_task=I64(0),
        finished_tasks=I64(0),
        holders=I64(2),  # the caller: once as a worker, and once while it waits
        started_threads=I64(0),
        tasks=schedule["tasks"],
        threads=threads,
        scratch_bytes=schedule["scratch_bytes"],
        scratch=builder.offset(job.pointer, scratch_offset),
        parameters=builder.offset(schedule.pointer, ctypes.sizeof(Schedule)),
    )
    arguments, results = frame["args"]["args"], frame["rets"]["rets"]
    places = [(arguments, i) for i in range(inputs)] + [(results, i) for i in range(outputs)]
    for number, (table, index) in enumerate(places):
        buffer = _Struct(
            builder, ffi.Buffer, builder.read(builder.offset(table, 8 * index), POINTER)
        )
        builder.write(builder.offset(job.address("buffers"), 8 * number), buffer["data"])
    return job


def _ask_for_huge_pages(builder: Builder, data: Value, size: Value) -> None:
    """Faulting in a fresh output 4 KiB at a time takes several times as long as computing it.

    NumPy gives the same advice for its arrays. If the system refuses it, nothing is lost.
    """
    start = builder.ptrtoint(data, I64)
    first = builder.and_(builder.add(start, I64(_HUGE_PAGE - 1)), I64(-_HUGE_PAGE))
    stop = builder.and_(builder.add(start, size), I64(-_HUGE_PAGE))
    with builder.if_then(builder.icmp_unsigned("<", first, stop)):
        builder.call_named("madvise", I32, first, builder.sub(stop, first), I32(_MADV_HUGEPAGE))


def _text(builder: Builder, text: str) -> Value:
    characters = ir.ArrayType(I8, len(text) + 1)(bytearray(text.encode() + b"\0"))
    variable = ir.GlobalVariable(builder.module, characters.type, "message")
    variable.linkage, variable.global_constant, variable.initializer = "private", True, characters
    return builder.bitcast(variable, POINTER)


def _define_work(module: Any, run_tasks: Any, processor: Processor) -> Any:
    """`work(job)` takes tasks until none is left: long runs first, for the prefetcher's sake."""
    builder = Builder(module, "work", ir.FunctionType(VOID, [POINTER]), processor)
    builder.function.linkage = "internal"
    job = _Struct(builder, _Job, builder.function.args[0])
    thread, tasks = job.add_atomically("started_threads", I64(1)), job["tasks"]
    scratch = builder.offset(job["scratch"], thread, job["scratch_bytes"])
    claim, run, leave = (builder.append_basic_block() for _ in range(3))
    builder.branch(claim)

    builder.position_at_end(claim)
    left = builder.sub(tasks, builder.least(job.read_atomically("next_task"), tasks))
    share = builder.add(builder.udiv(left, builder.mul(job["threads"], I64(2))), I64(1))
    first = job.add_atomically("next_task", share)
    builder.cbranch(builder.icmp_signed("<", first, tasks), run, leave)

    builder.position_at_end(run)
    stop = builder.least(builder.add(first, share), tasks)
    builder.call(run_tasks, [job.address("buffers"), job["parameters"], scratch, first, stop])
    job.add_atomically("finished_tasks", builder.sub(stop, first))
    builder.branch(claim)

    builder.position_at_end(leave)
    _let_go(builder, job)
    builder.ret_void()
    return builder.function


def _wait(builder: Builder, job: _Struct) -> None:
    check, pause, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(check)
    builder.position_at_end(check)
    unfinished = builder.icmp_signed("<", job.read_atomically("finished_tasks"), job["tasks"])
    builder.cbranch(unfinished, pause, done)
    builder.position_at_end(pause)
    builder.call_named("sched_yield", I32)  # the helper may need this very core
    builder.branch(check)
    builder.position_at_end(done)


def _let_go(builder: Builder, job: _Struct) -> None:
    with builder.if_then(builder.icmp_signed("==", job.add_atomically("holders", I64(-1)), I64(1))):
        builder.call_named("free", VOID, job.pointer)
