"""What code generation knows about a machine. It is plain data, so any machine's kernels can be made anywhere."""

from __future__ import annotations

from dataclasses import dataclass, replace

from lazygrad.settings import Numerics

MMA_WARP = 32  # the threads among which `mma.sync` and `wgmma` spread a matrix
MAX_CLUSTER = 8  # blocks


@dataclass(frozen=True)
class Target:
    """A device's limits and features, and the program's switches for rounding. It is all that a pass may ask about."""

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
    atomics64: bool = False
    emulates_threads: bool = False  # a CPU, which runs a block as loops: barriers and shared memory only cost time
    rounds_division: bool = True  # and square roots. Otherwise OpenCL allows those of float32 an error of 3 ULP.
    has_ptx: bool = False  # inline PTX: prefetches, and a fast exponential and reciprocal. NVIDIA's OpenCL takes it.
    has_nan_extrema: bool = False  # a float32 maximum or minimum that passes a NaN on is one instruction
    converts_bfloat16: bool = False  # so is rounding to bfloat16
    has_mma: bool = False  # matrix instructions for a warp, and asynchronous copies into shared memory
    float64_mma_rows: int = 0  # of the largest such instruction for float64, if it beats plain arithmetic
    has_wgmma: bool = False  # matrix instructions for four warps, and a copy engine that fetches their tiles
    has_clusters: bool = False  # a few blocks can run together, and write to each other's shared memory
    overlaps_kernels: bool = False  # a kernel can start before the one that it reads from has ended
    capability: int = 0  # for NVIDIA's compiler, and never for a pass. Set it through `with_capability`.

    @property
    def is_gpu(self) -> bool:
        """Whether kernels are written for blocks of threads."""
        return self.backend != "llvm"

    @property
    def runs_threads(self) -> bool:
        """Whether a block's threads really run side by side, so that it pays for them to share work."""
        return self.is_gpu and not self.emulates_threads

    @property
    def lockstep(self) -> int:
        """The threads that a GPU is taken to run as one. Teams of threads are sized by it, even if `warp` is 0."""
        return max(self.warp, 32)


def with_capability(target: Target, capability: int) -> Target:
    """The target with the features of an NVIDIA card of that compute capability, such as 90. Other devices have 0."""
    is_cuda = target.backend == "cuda"
    return replace(
        target,
        capability=capability,
        warp=MMA_WARP if capability else target.warp,
        has_ptx=capability > 0,
        has_nan_extrema=capability >= 80,
        converts_bfloat16=capability >= 80,
        has_mma=capability >= 80,
        float64_mma_rows={80: 8, 90: 16, 100: 8}.get(capability, 0) * is_cuda,
        has_wgmma=is_cuda and capability == 90,
        has_clusters=is_cuda and capability >= 90,
        overlaps_kernels=is_cuda and capability >= 90,
    )


# Stand-ins for a GPU that is not at hand.
H100 = with_capability(Target("cuda", 132, max_threads=1024, shared_bytes=227 << 10, atomics64=True), 90)
OPENCL_GPU = Target("opencl", 32, max_arguments=128)

# The scratch memory that the CPU runtime gives each thread.
SCRATCH_BYTES = 4 << 20
