"""Loading values as the maths takes them, and storing them: masks and 16-bit floats convert."""

import jax.numpy as jnp
import numpy as np

from jaxact_kernels.cpu.builder import I8, I16, Builder, Value, vector_type
from jaxact_kernels.cpu.graph import BOOL, Node, at_most, is_nan, provided, where
from jaxact_kernels.cpu.instructions import value_of

_INT8, _INT16, _INT32 = np.dtype(np.int8), np.dtype(np.int16), np.dtype(np.int32)
_FLOAT32 = np.dtype(np.float32)
_BITS, _FLOAT = provided("bits", _INT16, True), provided("float", _FLOAT32, True)
_FLOAT16_REBIAS = (127 - 15) << 23


def load(
    builder: Builder, pointer: Value, dtype: np.dtype, lanes: int, same: bool = False
) -> Value:
    """`lanes` adjacent elements; or if `same`, one element in every lane."""
    stored = vector_type({1: _INT8, 2: _INT16}.get(dtype.itemsize, dtype), lanes)
    if same:
        raw = builder.splat(builder.read(pointer, stored.element), lanes)
    else:
        raw = builder.read(pointer, stored)
    if stored.element == I8:
        return builder.icmp_signed("!=", raw, stored(None))
    if stored.element != I16:
        return raw
    if dtype == jnp.bfloat16:
        widened = (_BITS.astype(_INT32) << 16).view(_FLOAT32)
    elif builder.processor.converts_float16:
        widened = _BITS.view(dtype).astype(_FLOAT32)
    else:
        widened = _from_float16(_BITS.astype(_INT32))
    return value_of(builder, widened, {_BITS: raw}, lanes)


def store(builder: Builder, pointer: Value, dtype: np.dtype, value: Value) -> None:
    """Stores adjacent elements, rounded to the nearest of `dtype`."""
    lanes = value.type.count
    if dtype == BOOL:
        value = builder.zext(value, vector_type(_INT8, lanes))
    elif dtype == jnp.bfloat16 and lanes == 16 and "avx512bf16" in builder.processor.features:
        name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
        value = builder.call_named(name, vector_type(_INT16, lanes), value)
    elif dtype.itemsize == 2:
        if dtype == jnp.bfloat16:
            rounded = _to_bfloat16(_FLOAT)
        elif builder.processor.converts_float16:
            rounded = _FLOAT.astype(dtype)
        else:
            rounded = _to_float16(_FLOAT)
        value = value_of(builder, rounded, {_FLOAT: value}, lanes)
    builder.write(pointer, value)


def _rounded_off(bits: Node, count: int) -> Node:
    """`bits / 2**count`, to the nearest, with ties to even."""
    return (bits + ((bits >> count) & 1) + (2 ** (count - 1) - 1)) >> count


def _to_bfloat16(x: Node) -> Node:
    return where(is_nan(x), 0x7FC0, _rounded_off(x.view(_INT32), 16)).astype(_INT16)


def _from_float16(bits: Node) -> Node:
    """For processors with no instruction, where LLVM would call a library that may be absent."""
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + _FLOAT16_REBIAS
    normal = where(magnitude < 0x7C00, normal, normal + _FLOAT16_REBIAS)
    subnormal = (magnitude.astype(_FLOAT32) * 2.0**-24).view(_INT32)
    return (where(magnitude < 0x400, subnormal, normal) | ((bits & 0x8000) << 16)).view(_FLOAT32)


def _to_float16(x: Node) -> Node:
    magnitude = at_most(abs(x), 65536.0)
    normal = _rounded_off(magnitude.view(_INT32) - _FLOAT16_REBIAS, 13)
    # Beside 0.5, a float32 has the spacing of float16's subnormals.
    subnormal = (magnitude + 0.5).view(_INT32) & 0x7FF
    bits = where(is_nan(x), 0x7E00, where(magnitude < 2.0**-14, subnormal, normal))
    return (bits | ((x.view(_INT32) >> 16) & 0x8000)).astype(_INT16)
