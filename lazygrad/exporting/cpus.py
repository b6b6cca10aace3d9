"""The CPUs that a model can be exported for, and the code with which it makes sure that it is on one."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import llvmlite.binding as llvm

from lazygrad.graph.target import Target
from lazygrad.runtime.llvm.host import NEON, OLDER_CPUS, cpu_target, host_target

_AVX512 = OLDER_CPUS["avx2"][1] | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
# From the oldest on, each with LLVM's name for it and its extensions. A host's other extensions are of no use to
# the kernels, and would only keep the object from other machines.
_X86 = OLDER_CPUS | {"avx512": ("x86-64-v4", _AVX512), "avx512bf16": ("x86-64-v4", _AVX512 | {"avx512bf16"})}
# By a leaf and a subleaf of the CPUID instruction, and a register of its answer: the bit for each extension.
_CPUID = {
    (1, 0, 2): {"sse3": 0, "ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "popcnt": 23, "avx": 28, "f16c": 29},
    (7, 0, 1): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30}
    | {"avx512vl": 31},
    (7, 1, 0): {"avx512bf16": 5},
    (0x80000001, 0, 2): {"lzcnt": 5},
}
_OSXSAVE = 1 << 27  # of the first of those registers. Without it, XGETBV is itself an illegal instruction.
_SAVES_AVX, _SAVES_AVX512 = 0x06, 0xE6  # in XGETBV's answer: the registers that the operating system looks after


class Machine(NamedTuple):
    name: str
    target: Target

    @property
    def description(self) -> str:
        architecture = self.target.triple.partition("-")[0]
        return f"{architecture} with {self.name.upper()}"

    @property
    def baseline(self) -> str:
        """The attributes of a function that must run on any CPU of the architecture."""
        return '"target-cpu"="x86-64" "target-features"="+sse2"' if self.name in _X86 else ""


def choose(name: str, threads: int) -> Machine:
    host = host_target()
    is_x86, is_arm = host.triple.startswith("x86_64"), host.triple.startswith(("aarch64", "arm64"))
    # LLVM can assemble CPUID only on x86 itself.
    targets = {key: cpu_target(host.triple, *x) for key, x in _X86.items() if is_x86}
    targets["neon"] = cpu_target(host.triple if is_arm else "aarch64-unknown-linux-gnu", "generic", NEON)
    fitting = [key for key, x in targets.items() if x.features <= host.features]
    if name == "host" and fitting:
        name = fitting[-1]
    if not isinstance(name, str) or name not in targets:
        raise ValueError(f"export: cpu must be one of {', '.join(['host'] * bool(fitting) + [*targets])}, not {name!r}")
    features = targets[name].features
    if "avx512f" in features and "evex512" in llvm.get_host_cpu_features():  # older LLVMs want it for 512 bits
        features |= {"evex512"}
    return Machine(name, replace(targets[name], cores=threads, features=features))


def check(machine: Machine) -> list[str]:
    """The body of a function that returns whether the CPU has what the kernels need."""
    features, lines = machine.target.features, list[str]()
    if "avx" not in features:
        return ["ret i1 true"]

    def require(answer: str, register: int, bits: int) -> None:
        n = len(lines)
        lines.append(f"%answer{n} = call {{ i32, i32, i32, i32 }} {answer}")
        lines.append(f"%register{n} = extractvalue {{ i32, i32, i32, i32 }} %answer{n}, {register}")
        lines.append(f"%found{n} = and i32 %register{n}, u{bits:#x}")
        lines.append(f"%has{n} = icmp eq i32 %found{n}, u{bits:#x}")
        lines.append(f"br i1 %has{n}, label %next{n}, label %lacking")
        lines.append(f"next{n}:")

    def ask(instruction: str, eax: int, ecx: int) -> str:
        return f'asm sideeffect "{instruction}", "={{ax}},={{bx}},={{cx}},={{dx}},0,2"(i32 u{eax:#x}, i32 {ecx})'

    require(ask("cpuid", 1, 0), 2, _OSXSAVE)
    require(ask("xgetbv", 0, 0), 0, _SAVES_AVX512 if "avx512f" in features else _SAVES_AVX)
    for (leaf, subleaf, register), places in _CPUID.items():
        require(ask("cpuid", leaf, subleaf), register, sum(1 << places[x] for x in features & places.keys()))
    return [*lines, "ret i1 true", "lacking:", "ret i1 false"]
