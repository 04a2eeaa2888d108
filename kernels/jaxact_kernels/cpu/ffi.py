"""The structs of XLA's foreign function interface that the handler uses, as in its `c_api.h`.

A struct may end early here: within a major version, XLA only appends fields.
"""

import ctypes
import functools
import pathlib
import re
from ctypes import c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import jax

KNOWN_MAJOR_VERSION = 0
METADATA_EXTENSION = 1
RESOURCE_EXHAUSTED = 8


def header() -> str:
    return pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()


@functools.cache
def installed_version() -> tuple[int, int]:
    """The major and minor version of the installed jaxlib's FFI."""
    found = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header()))
    return int(found["MAJOR"]), int(found["MINOR"])


def struct(name: str, /, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


def _extensible(name: str, /, **fields: Any) -> Any:
    return struct(name, struct_size=c_size_t, extension_start=c_void_p, **fields)


ExtensionBase = struct("Extension_Base", struct_size=c_size_t, type=c_int32, next=c_void_p)
MetadataExtension = struct("Metadata_Extension", extension_base=ExtensionBase, metadata=c_void_p)
ApiVersion = _extensible("Api_Version", major_version=c_int32, minor_version=c_int32)
Metadata = struct("Metadata", struct_size=c_size_t, api_version=ApiVersion, traits=c_int32)

Buffer = _extensible("Buffer", dtype=c_int32, data=c_void_p)
Array = struct("Array", dtype=c_int32, size=c_size_t, data=c_void_p)
Args = _extensible("Args", size=c_int64, types=c_void_p, args=c_void_p)
Rets = _extensible("Rets", size=c_int64, types=c_void_p, rets=c_void_p)
Attrs = _extensible("Attrs", size=c_int64, types=c_void_p, names=c_void_p, attrs=c_void_p)
CallFrame = _extensible(
    "CallFrame", api=c_void_p, ctx=c_void_p, stage=c_int32, args=Args, rets=Rets, attrs=Attrs
)

Api = _extensible(
    "Api",
    api_version=ApiVersion,
    internal_api=c_void_p,
    Error_Create=c_void_p,
    Error_GetMessage=c_void_p,
    Error_Destroy=c_void_p,
    Handler_Register=c_void_p,
    Stream_Get=c_void_p,
    Type_Register=c_void_p,
    ExecutionContext_Get=c_void_p,
    State_Set=c_void_p,
    State_Get=c_void_p,
    DeviceMemory_Allocate=c_void_p,
    DeviceMemory_Free=c_void_p,
    ThreadPool_Schedule=c_void_p,
    ThreadPool_NumThreads=c_void_p,
)
# The argument of each function of `Api` that the handler calls.
ARGUMENTS = {
    "Error_Create": _extensible("Error_Create_Args", message=c_void_p, errc=c_int32),
    "ThreadPool_Schedule": _extensible(
        "ThreadPool_Schedule_Args", ctx=c_void_p, task=c_void_p, data=c_void_p
    ),
    "ThreadPool_NumThreads": _extensible(
        "ThreadPool_NumThreads_Args", ctx=c_void_p, num_threads=c_void_p
    ),
}
