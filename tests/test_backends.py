"""The switches for precision, beside PyTorch's."""

import subprocess
import sys

from oracle import compare, raised

from lazygrad import backends

# Each framework runs it in a process of its own, since a level that has been set cannot be made unset again.
PROGRAM = """
import sys
T = __import__(sys.argv[1])
b = T.backends
for level, precision in [
    (b, "none"), (b, "ieee"), (b, "tf32"), (b.cudnn, "ieee"), (b.cuda.matmul, "tf32"), (b.cudnn, "none"), (b, "none"),
    (b.cudnn.conv, "none"), (b.cudnn.conv, "tf32"), (b, "bf16"), (b.cuda.matmul, "none"), (b.cudnn, "fast"),
]:
    try:
        level.fp32_precision = precision
    except RuntimeError:
        print("refused")
    levels = [x.fp32_precision for x in (b, b.cudnn, b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul)]
    print(levels)
    if T.__name__ == "lazygrad":
        assert (b.cudnn.allow_tf32, b.cuda.matmul.allow_tf32) == (levels[2] == "tf32", levels[4] == "tf32")
"""


def test_each_level_of_fp32_precision_inherits_as_in_pytorch():
    ours, theirs = (
        subprocess.check_output([sys.executable, "-c", PROGRAM, x], text=True) for x in ("lazygrad", "torch")
    )
    assert ours == theirs


def test_the_older_switches_show_in_fp32_precision(monkeypatch):
    monkeypatch.setattr(backends.cuda.matmul, "allow_tf32", True)
    assert (backends.cuda.matmul.fp32_precision, backends.get_float32_matmul_precision()) == ("tf32", "high")


def test_the_switches_of_cuda_read_back():
    def program(T, device):
        cuda, attention = T.backends.cuda, T.nn.attention
        with attention.sdpa_kernel([attention.SDPBackend.MATH, attention.SDPBackend.CUDNN_ATTENTION]):
            cuda.enable_flash_sdp(enabled=True)
            inside = [getattr(cuda, f"{x}_sdp_enabled")() for x in ("flash", "math", "mem_efficient", "cudnn")]
        after = cuda.mem_efficient_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()
        return inside, after, cuda.preferred_linalg_library().name, raised(lambda: cuda.preferred_blas_library("fast"))

    compare(program)
