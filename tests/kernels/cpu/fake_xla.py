"""Calls a CPU kernel as XLA would, on buffers and with a thread pool that a test controls."""

import ctypes
import mmap
import threading

import numpy as np

from jaxact_kernels.cpu import compiler, ffi, kernel, segments
from jaxact_kernels.cpu.handler import Schedule

_libc = ctypes.CDLL(None)
_FUNCTION = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_TASK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def guarded(array, at_end):
    """A copy that touches an unreadable page, at its end or at its start."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for offset in (0, page + room):
        assert _libc.mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0) == 0
    start = page + (room - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Pool:
    """XLA's API. Each task gets a thread, which starts at once unless the pool is busy."""

    def __init__(self, threads=1, busy=False, failing=None):
        self.size, self.busy, self.failing = threads, busy, failing
        self.threads, self.errors = [], []
        self._functions = {name: _FUNCTION(self._entry(name)) for name in ffi.ARGUMENTS}
        addresses = {n: ctypes.cast(f, ctypes.c_void_p) for n, f in self._functions.items()}
        self.api = ffi.Api(**addresses)

    ERROR = 0xE440

    def _entry(self, name):
        def entry(address):
            arguments = ffi.ARGUMENTS[name].from_address(address)
            assert arguments.struct_size == ctypes.sizeof(arguments)
            return self.ERROR if name == self.failing else getattr(self, name)(arguments)

        return entry

    def Error_Create(self, arguments):
        self.errors.append((arguments.errc, ctypes.string_at(arguments.message).decode()))
        return self.ERROR

    def ThreadPool_NumThreads(self, arguments):
        ctypes.c_int64.from_address(arguments.num_threads).value = self.size

    def ThreadPool_Schedule(self, arguments):
        self.threads.append(threading.Thread(target=_TASK(arguments.task), args=[arguments.data]))
        if not self.busy:
            self.threads[-1].start()

    def drain(self):
        for thread in self.threads:
            if self.busy:
                thread.start()
            thread.join()


def call(launch, inputs, outputs, pool, plan=None):
    """The error that the handler returns, or None."""
    loaded = compiler.load(launch.description)
    plan = launch.plan(loaded) if plan is None else plan
    alive = []

    def table(structs):
        alive.append((structs, (ctypes.c_void_p * len(structs))(*map(ctypes.addressof, structs))))
        return ctypes.addressof(alive[-1][1])

    def buffers(arrays, described):
        return table([ffi.Buffer(data=arrays[each.name].ctypes.data) for each in described])

    frame = ffi.CallFrame(
        api=ctypes.addressof(pool.api),
        args=ffi.Args(args=buffers(inputs, launch.description.inputs)),
        rets=ffi.Rets(rets=buffers(outputs, launch.description.outputs)),
        attrs=ffi.Attrs(attrs=table([ffi.Array(size=plan.size, data=plan.ctypes.data)])),
    )
    return _FUNCTION(loaded.address)(ctypes.addressof(frame))


def prepared(program, inputs, axes, tuning, segment_count=None):
    """The first launch of a program, and outputs for it that hold NaN or -1."""
    if segment_count:
        launch = segments.prepare(program, inputs, *axes, segment_count, tuning, program.reduces)
    else:
        launch = kernel.prepare(program, inputs, axes, tuning, program.reduces)
    outputs = {
        name: np.full(each.shape, -1 if each.dtype.kind == "i" else np.nan, each.dtype)
        for name, each in launch.outputs.items()
    }
    return launch, outputs


def run_tasks(launch, inputs, outputs, at_end, tasks=None):
    """Runs tasks on this thread, with scratch memory that touches an unreadable page."""
    described, loaded = launch.description, compiler.load(launch.description)
    plan, tasks = launch.plan(loaded), tasks or range(launch.tasks)
    scratch = guarded(np.zeros(Schedule.from_buffer(plan).scratch_bytes, np.uint8), at_end)
    arrays = [inputs[each.name] for each in described.inputs]
    arrays += [outputs[each.name] for each in described.outputs]
    table = np.array([array.ctypes.data for array in arrays], np.uint64)
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 2)
    function(compiler.address_of(loaded.name + "_tasks"))(
        table.ctypes.data,
        plan.ctypes.data + ctypes.sizeof(Schedule),
        scratch.ctypes.data,
        tasks.start,
        tasks.stop,
    )
