"""What code generation knows about a machine. It is plain data, so any machine's kernels can be made anywhere."""

from __future__ import annotations

from dataclasses import dataclass

from lazygrad.settings import Numerics


@dataclass(frozen=True)
class Target:
    backend: str  # "llvm", "opencl" or "cuda"
    cores: int  # threads of a CPU, or multiprocessors of a GPU
    float64: bool = True
    max_arguments: int = 256  # of one kernel
    numerics: Numerics = Numerics()  # noqa: RUF009, as it is a tuple

    # LLVM
    triple: str = ""
    cpu: str = ""
    features: frozenset[str] = frozenset()  # LLVM's names of the extensions that are present, such as "avx2"
    vector_bytes: int = 16
    vector_registers: int = 16
    l2_bytes: int = 512 << 10  # of one core

    # CUDA and OpenCL
    max_threads: int = 256  # in a block
    shared_bytes: int = 32 << 10  # the most that a block can ask for
    warp: int = 0  # how many threads can exchange registers, or 0 if none can
    capability: int = 0  # NVIDIA's compute capability, such as 90. Its OpenCL takes inline PTX too.
    atomics64: bool = False
    emulates_threads: bool = False  # a CPU, which runs a block as loops: barriers and shared memory only cost time
    rounds_division: bool = True  # and square roots. Otherwise OpenCL allows those of float32 an error of 3 ULP.

    @property
    def is_gpu(self) -> bool:
        """Whether kernels are written for blocks of threads."""
        return self.backend != "llvm"

    @property
    def runs_threads(self) -> bool:
        """Whether a block's threads really run side by side, so that it pays for them to share work."""
        return self.is_gpu and not self.emulates_threads

    @property
    def has_mma(self) -> bool:
        return self.capability >= 80

    @property
    def has_wgmma(self) -> bool:
        return self.backend == "cuda" and self.capability == 90

    @property
    def overlaps_kernels(self) -> bool:
        """Whether a kernel can start before the one that it reads from has ended."""
        return self.backend == "cuda" and self.capability >= 90


# Stand-ins for a GPU that is not at hand.
H100 = Target("cuda", 132, max_threads=1024, shared_bytes=227 << 10, warp=32, capability=90, atomics64=True)
OPENCL_GPU = Target("opencl", 32, max_arguments=128)

# The scratch memory that the CPU runtime gives each thread.
SCRATCH_BYTES = 4 << 20
