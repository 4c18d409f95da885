"""The processor that code is generated for."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    """An LLVM triple and CPU, with the facts that code generation is tuned by."""

    triple: str
    cpu: str
    features: str  # In LLVM's form: "+avx2,+fma,-avx512f".
    vector_bytes: int  # Zero asks for scalar code.

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_gpu(self) -> bool:
        return self.triple.startswith("nvptx")

    @property
    def has_fma(self) -> bool:
        return self.is_arm or self.is_gpu or self.has("fma")

    @property
    def vector_registers(self) -> int:
        return 32 if self.is_arm or self.has("avx512f") else 16

    def lanes(self, itemsize: int) -> int:
        """How many elements of this size fill one vector register."""
        return max(1, self.vector_bytes // itemsize)


_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = "+avx,+avx2,+fma,+f16c"
_AVX512 = f"{_AVX2},+avx512f,+avx512dq,+avx512bw,+avx512vl"

LEVELS = {
    "avx512": Target(_X86, "x86-64-v4", _AVX512, 64),
    "avx2": Target(_X86, "x86-64-v3", _AVX2, 32),
    "sse4": Target(_X86, "x86-64-v2", "+sse4.2", 16),
    "neon": Target("aarch64-unknown-linux-gnu", "generic", "+neon", 16),
}


@functools.cache
def host() -> Target:
    """This machine's processor, at its widest vectors."""
    features = llvm.get_host_cpu_features()
    width = 64 if features.get("avx512vl") else 32 if features.get("avx2") else 16
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten(), width)
