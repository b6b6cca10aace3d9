"""Where CUDA C and OpenCL C differ. Neither includes a header: a kernel carries the few helpers that it calls."""

from __future__ import annotations

from dataclasses import dataclass

from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import DType


@dataclass(frozen=True)
class Dialect:
    types: dict[DType, str]
    long_suffix: str
    float_suffix: str  # of a math function on float32
    entry: str
    spaces: dict[str, str]  # qualifiers of a pointer
    restrict: str
    shared: str
    block: str
    thread: str
    barriers: dict[str, str]
    vector: str
    pack: str
    lane: str
    bitcast: str
    helpers: dict[str, str]  # the definition of each word that needs one


_COMMON = {dtypes.bool: "bool", dtypes.int16: "short", dtypes.int32: "int", dtypes.uint32: "uint"}
_COMMON |= {dtypes.float32: "float", dtypes.float64: "double", dtypes.float16: "ushort", dtypes.bfloat16: "ushort"}

CUDA = Dialect(
    types=_COMMON
    | {dtypes.uint8: "uchar", dtypes.int8: "signed char", dtypes.int64: "long long", dtypes.uint64: "u64"},
    long_suffix="LL",
    float_suffix="f",
    entry='extern "C" __global__ void {cluster}__launch_bounds__({threads}{resident}) {name}',
    spaces={"global": "", "shared": ""},
    restrict="__restrict__",
    shared="__shared__ __align__({alignment}) {declaration};",
    block="blockIdx.x",
    thread="threadIdx.x",
    barriers={"block": "__syncthreads();", "warp": "__syncwarp();"},
    vector="vec<{element}, {lanes}>",
    pack="{vector}{{{parts}}}",
    lane="{vector}.at[{lane}]",
    bitcast="bit_cast<{type}>({value})",
    helpers={
        "uchar": "typedef unsigned char uchar;",
        "ushort": "typedef unsigned short ushort;",
        "uint": "typedef unsigned int uint;",
        "u64": "typedef unsigned long long u64;",
        "INFINITY": "#undef INFINITY\n#define INFINITY __int_as_float(0x7f800000)",
        "NAN": "#undef NAN\n#define NAN __int_as_float(0x7fc00000)",
        "vec": "template <class T, int N> struct alignas(sizeof(T) * N) vec { T at[N]; };",
        "TensorMap": "struct alignas(64) TensorMap { char opaque[128]; };",
        "bit_cast": "template <class To, class From> __device__ To bit_cast(From x) "
        "{ union { From from; To to; } both = {x}; return both.to; }",
        "from_float16": "__device__ float from_float16(unsigned short x) "
        '{ float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }',
        "to_float16": "__device__ unsigned short to_float16(float x) "
        '{ unsigned short y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }',
        # The instruction for two runs several times as fast as the one for a single number.
        "to_bfloat16": "__device__ unsigned short to_bfloat16(float x) "
        '{ unsigned y; asm("cvt.rn.bf16x2.f32 %0, 0f00000000, %1;" : "=r"(y) : "f"(x)); return y; }',
        **{
            f"pair_of_{name}": f"__device__ int pair_of_{name}(float low, float high) "
            f'{{ int y; asm("cvt.rn.{kind}x2.f32 %0, %2, %1;" : "=r"(y) : "f"(low), "f"(high)); return y; }}'
            for name, kind in (("bfloat16", "bf16"), ("float16", "f16"))
        },
        **{
            name: f'__device__ float {name}(float x) {{ asm("{instruction}.f32 %0, %0;" : "+f"(x)); return x; }}'
            for name, instruction in (
                ("fast_exp2", "ex2.approx.ftz"),
                ("fast_reciprocal", "rcp.approx.ftz"),
                ("fast_tanh", "tanh.approx"),
            )
        },
        "to_tf32": "__device__ float to_tf32(float x) "
        '{ int y; asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(y) : "f"(x)); return __int_as_float(y); }',
        **{
            f"nan_{name}f": f"__device__ float nan_{name}f(float a, float b) "
            f'{{ float y; asm("{name}.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }}'
            for name in ("max", "min")
        },
        "add_float32": "#define add_float32 atomicAdd",
        "add_float64": "#define add_float64 atomicAdd",
        "add_int32": "#define add_int32 atomicAdd",
        "add_int64": "__device__ void add_int64(long long *to, long long x) "
        "{ atomicAdd((unsigned long long *)to, (unsigned long long)x); }",
    },
)

_ATOMICS_64 = "#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable\n"
_ADD_BY_EXCHANGE = """void add_{name}(volatile __global {real} *to, {real} x) {{
  {bits} seen = 0, expected;
  do {{
    expected = seen;
    seen = {exchange}((volatile __global {bits} *)to, expected, as_{bits}(as_{real}(expected) + x));
  }} while (seen != expected);
}}"""

OPENCL = Dialect(
    types=_COMMON | {dtypes.uint8: "uchar", dtypes.int8: "char", dtypes.int64: "long", dtypes.uint64: "ulong"},
    long_suffix="L",
    float_suffix="",
    entry="#pragma OPENCL FP_CONTRACT OFF\n__kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) void {name}",
    spaces={"global": "__global ", "shared": "__local "},
    restrict="restrict",
    shared="__local {declaration} __attribute__((aligned({alignment})));",
    block="get_group_id(0)",
    thread="get_local_id(0)",
    barriers={"block": "barrier(CLK_LOCAL_MEM_FENCE);"},
    vector="{element}{lanes}",
    pack="({vector})({parts})",
    lane="{vector}.s{lane:x}",
    bitcast="as_{type}({value})",
    helpers={
        "double": "#pragma OPENCL EXTENSION cl_khr_fp64 : enable",
        "from_float16": "float from_float16(ushort x) { return vload_half(0, (half *)&x); }",
        "to_float16": "ushort to_float16(float x) { ushort y; vstore_half_rte(x, 0, (half *)&y); return y; }",
        "add_float32": _ADD_BY_EXCHANGE.format(name="float32", real="float", bits="int", exchange="atomic_cmpxchg"),
        "add_float64": _ATOMICS_64
        + _ADD_BY_EXCHANGE.format(name="float64", real="double", bits="long", exchange="atom_cmpxchg"),
        "add_int32": "#define add_int32 atomic_add",
        "add_int64": _ATOMICS_64 + "#define add_int64 atom_add",
    },
)
