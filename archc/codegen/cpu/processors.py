"""The instruction sets that kernels are compiled for."""

import os
import platform
from dataclasses import dataclass

from archc.errors import ArchcError, UnavailableError
from archc.runtime.runners.cpu_flags import present_flags

LANES = 16  # float32 values in a vector; LLVM splits it on narrower machines
DEPTH = 32  # the operands of a product are padded with zeros to a multiple of this
QUAD = 4  # inputs that one lane of an integer product takes at once
OFFSET = 128  # is added to the weights of an integer product
VARIABLE = "ARCHC_KERNEL_PROCESSOR"  # tells a compiling process its target
LLVM_NAMES = {"atomics": "lse", "asimddp": "dotprod"}  # where they differ from Linux's by more than an underscore


@dataclass(frozen=True)
class Processor:
    name: str
    machine: str  # as platform.machine() gives it
    flags: tuple[str, ...]  # as /proc/cpuinfo gives them

    @property
    def features(self) -> list[str]:
        """The flags in LLVM's spelling."""
        return [LLVM_NAMES.get(flag, flag.replace("_", "")) for flag in self.flags]

    @property
    def llvm(self) -> tuple[str, str]:
        """LLVM's processor and feature string."""
        return "generic" if self.arm else "x86-64-v3", ",".join(f"+{name}" for name in self.features)

    @property
    def arm(self) -> bool:
        return self.machine == "aarch64"

    @property
    def avx512(self) -> bool:
        return "avx512f" in self.flags

    @property
    def pairs(self) -> bool:
        """Whether one instruction multiplies and adds pairs of bfloat16."""
        return "avx512_bf16" in self.flags or "bf16" in self.flags

    @property
    def vnni(self) -> bool:
        return "avx512_vnni" in self.flags

    @property
    def quads(self) -> bool:
        """Whether one instruction multiplies and adds fours of bytes."""
        return self.vnni or "asimddp" in self.flags

    @property
    def panel(self) -> int:
        """Columns in a tile of a matrix product: as many as six rows of accumulators leave registers for."""
        return LANES * (4 if self.avx512 else 1)

    def operand(self, dtype: str) -> str:
        """The type that products take their operands in, for a build of this dtype."""
        return "bfloat16" if dtype == "bfloat16" and self.pairs else "float32"


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_DOTPROD = ("atomics", "asimddp")  # the atomic instructions are older, so every such processor has them
PROCESSORS = {  # the best first
    processor.name: processor
    for processor in (
        Processor("avx512-bf16", "x86_64", (*_AVX512, "avx512_vnni", "avx512_bf16")),
        Processor("avx512-vnni", "x86_64", (*_AVX512, "avx512_vnni")),
        Processor("avx512", "x86_64", _AVX512),
        Processor("avx2", "x86_64", _AVX2),
        Processor("aarch64-bf16", "aarch64", (*_DOTPROD, "bf16")),
        Processor("aarch64-dotprod", "aarch64", _DOTPROD),
        Processor("aarch64", "aarch64", ()),
    )
}


def processor(name: str | None) -> Processor:
    """The named processor, or the best that this machine can run."""
    if name in PROCESSORS:
        return PROCESSORS[name]
    if name not in (None, "native"):
        raise ArchcError(f"unknown --cpu `{name}`; choose from native, {', '.join(PROCESSORS)}")
    present = present_flags()
    for candidate in PROCESSORS.values():
        if candidate.machine == platform.machine() and present.issuperset(candidate.flags):
            return candidate
    raise UnavailableError("native kernels need Linux on x86-64 with AVX2 or on AArch64; use --target onnx")


TARGET = PROCESSORS[os.environ.get(VARIABLE, "avx2")]  # read by kernels only, while they are being compiled
