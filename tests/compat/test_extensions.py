"""A package with an extension that is compiled against PyTorch imports, and fails only where it calls that."""

import shutil
import subprocess

import pytest

FAILS = """
def fails(call):
    try:
        call()
    except NotImplementedError as error:
        return str(error)
"""


def test_a_package_that_loads_operators(run, write):
    write(
        "sound/__init__.py",
        """
        import torch

        try:
            torch.ops.load_library("sound.so")
        except OSError as error:
            raise ImportError("sound is badly installed") from error
        HAS_CUDA = torch.ops.sound_build.cuda_version() is not None
        echo = torch.ops.sound.echo.default

        @torch.library.custom_op("sound::louder", mutates_args=())
        def louder(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        hum = torch.ops.sound.hum
        torch.library.register_fake("sound::hum")(lambda x: x)
        torch.library.register_autograd("sound::hum", lambda ctx, g: g)
        torch.library.register_autograd(echo, lambda ctx, g: g)
        version = lambda: torch.ops.sound_build.cuda_version()
        """,
    )
    write("models.py", "import sound")
    program = """
import torch
try:
    import models
except Exception:
    print("no models")
import sound
x = torch.ones(1)
assert not sound.HAS_CUDA and torch.ops.sound.louder(x).item() == 2
assert not hasattr(torch.ops, "other") and not hasattr(torch.ops.sound, "other")
for call in (lambda: sound.echo(x), lambda: sound.hum(x), lambda: torch.ops.sound.hum(x), sound.version):
    print(fails(call))
"""
    names = ["sound.echo.default", "sound.hum", "sound.hum", "sound_build.cuda_version"]
    expected = [f"lazygrad lacks PyTorch's C++ library, which torch.ops.{name} needs" for name in names]
    assert run(write("main.py", FAILS + program)).stdout.splitlines() == expected


def test_fallbacks_are_still_taken(run, write):
    write("fast.py", "import torch; torch.ops.load_library('fast.so')")
    write(
        "careful.py",
        """
        import contextlib, torch

        def load():
            torch.ops.load_library("careful.so")
            print("loaded")

        try:
            load()
        except (ImportError, OSError):
            print("own fallback")
        with contextlib.suppress(OSError):
            load()
        try:
            import fast
        except Exception:
            print("importer's fallback")
        """,
    )
    result = run(write("main.py", "import careful, torch; torch.ops.load_library('mine.so')"), status=1)
    assert result.stdout.splitlines() == ["own fallback", "importer's fallback"]
    assert "OSError: lazygrad lacks PyTorch's C++ library, which mine.so needs" in result.stderr


@pytest.mark.skipif(not shutil.which("cc"), reason="it needs a C compiler")
def test_a_package_with_an_extension_module(run, write, tmp_path):
    for package, symbol in (("boxes", "_ZN3c105ErrorE"), ("broken", "unrelated")):
        write(f"{package}/__init__.py", "from ._C import Box, overlap\nclass Square(Box): pass")
        source = write(f"{package}/c.c", f"extern int {symbol}; int *address = &{symbol};")
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", f"{package}/_C.so"], cwd=tmp_path, check=True)
    program = """
try:
    import boxes
except ImportError:
    print("fallback")
import boxes
print(fails(lambda: boxes.overlap(1)))
assert fails(boxes.Square)
import broken
"""
    result = run(write("main.py", FAILS + program), status=1)
    expected = ["fallback", "lazygrad lacks PyTorch's C++ library, which boxes._C.overlap needs"]
    assert result.stdout.splitlines() == expected and "undefined symbol: unrelated" in result.stderr


def test_torchvision_finds_its_library_loaded_and_gets_our_operators(run, write):
    write(
        "torchvision/__init__.py",
        """
        import torch

        try:
            torch.ops.load_library("_C.so")
        except OSError:
            raise SystemExit("no operators")
        torch.library.Library("torchvision", "IMPL", "Meta").impl(torch.ops.torchvision.roi_align.default, print)
        torch.library.register_autograd("torchvision::nms", print)
        torch.library.register_fake("torchvision::nms")(print)
        pool = lambda x: torch.ops.torchvision.roi_pool(x)
        """,
    )
    program = """
import torch, torchvision
boxes = torch.tensor([[0, 0, 4, 4], [1, 0, 4, 4], [5, 5, 7, 8.0]])
print(torch.ops.torchvision.nms(boxes, boxes[:, 0], 0.5).tolist(), hasattr(torch.library, "Library"))
assert "roi_pool" in fails(lambda: torchvision.pool(boxes))
"""
    assert run(write("main.py", FAILS + program)).stdout == "[2, 1] False\n"
