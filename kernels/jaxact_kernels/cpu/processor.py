"""The processor that code is generated for."""

import dataclasses
import functools


@dataclasses.dataclass(frozen=True)
class Processor:
    """A target, in LLVM's names."""

    triple: str
    name: str
    features: frozenset[str]

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512bw" in self.features else 32 if "avx2" in self.features else 16

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.features or not self.is_x86


@functools.cache
def host() -> Processor:
    import llvmlite.binding as llvm

    triple = llvm.get_process_triple()
    # An Arm kernel needs nothing beyond the base instructions, and macOS lists no features.
    features = llvm.get_host_cpu_features() if triple.startswith("x86_64") else {}
    present = frozenset(name for name, is_present in features.items() if is_present)
    return Processor(triple, llvm.get_host_cpu_name(), present)
