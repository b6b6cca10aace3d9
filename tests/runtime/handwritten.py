"""One small kernel in each backend's language, and ways to run it."""

import os
import struct
import subprocess
import sys
import textwrap
import uuid

import numpy as np

from lazygrad.runtime.launch import Launch, Pointer, Source, Word

# out[i] = x[i] * scale + shift + BIAS, for a 4-byte scale and an 8-byte shift. On the CPU a block is one element.
AFFINE = {
    "llvm": """
define void @affine(ptr %arguments, i64 %block, ptr %scratch) {
  %words = load {ptr, i64, ptr, i64}, ptr %arguments
  %out = extractvalue {ptr, i64, ptr, i64} %words, 0
  %word = extractvalue {ptr, i64, ptr, i64} %words, 1
  %x = extractvalue {ptr, i64, ptr, i64} %words, 2
  %shift = extractvalue {ptr, i64, ptr, i64} %words, 3
  %low = trunc i64 %word to i32
  %scale = sext i32 %low to i64
  %from = getelementptr i64, ptr %x, i64 %block
  %to = getelementptr i64, ptr %out, i64 %block
  %value = load i64, ptr %from
  %scaled = mul i64 %value, %scale
  store volatile i64 %scaled, ptr %scratch, align 64
  %kept = load volatile i64, ptr %scratch, align 64
  %shifted = add i64 %kept, %shift
  %result = add i64 %shifted, BIAS
  store i64 %result, ptr %to
  ret void
}
; """,
    "opencl": """
__kernel void affine(__global long *out, int scale, __global const long *x, long shift) {
  out[get_global_id(0)] = x[get_global_id(0)] * scale + shift + BIAS;
}
// """,
    "cuda": """
extern "C" __global__ void affine(long long *out, int scale, const long long *x, long long shift) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = x[i] * scale + shift + BIAS;
}
// """,
}
COUNT = 256
NBYTES = 8 * COUNT
X = np.arange(COUNT, dtype=np.int64)


def affine(device, bias=0, note=""):
    return Source("affine", AFFINE[device.target.backend].replace("BIAS", str(bias)) + note + "\n")


def unseen(device, bias=0):
    """A kernel that this process has never built."""
    return affine(device, bias, uuid.uuid4().hex)


def launch(device, program, out, x, scale=0, shift=1, count=COUNT):
    """`out` and `x` are each a slot and an offset. `scale` and `shift` are the positions of words."""
    threads = min(count, 32) if device.target.is_gpu else 1
    arguments = Pointer(*out, 8 * count), Word(scale, 4), Pointer(*x, 8 * count), Word(shift, 8)
    return Launch(program, count // threads, threads, 0, arguments)


def words(*values):
    return struct.pack(f"<{len(values)}q", *values)


def read(device, buffer):
    array = np.empty(buffer.nbytes // 8, np.int64)
    device.download(buffer, array)
    return array


def apply(device, program, scale=1, shift=0):
    """The program's result on X."""
    out = device.allocate(NBYTES)
    device.prepare([launch(device, program, (0, 0), (1, 0))]).run([out, device.upload(X)], words(scale, shift))
    return read(device, out)


def run_python(code, wrapper=(), **environment):
    """Run code in a new process, which must succeed and print nothing to stderr, and return its output."""
    inherited = {name: value for name, value in os.environ.items() if name != "LAZYGRAD_BACKEND"}
    environment = {**inherited, "PYTHONPATH": os.pathsep.join(sys.path), **environment}
    command = [*wrapper, sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(code)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    return result.stdout.strip()
