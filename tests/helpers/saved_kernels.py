"""CUDA kernels that one run of the tests saves, for another version of NVRTC to compile.

python tests/helpers/saved_kernels.py MAJOR FOLDER
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lazygrad.runtime.cache import cache_key
from lazygrad.runtime.compiler import CompileError
from lazygrad.runtime.launch import Source
from lazygrad.runtime.process import usable_cores


def save(folder, text, capability):
    path = Path(folder, str(capability), f"{cache_key(text)[:24]}.cu")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def compile_all(major, folder):
    """What went wrong, if anything did."""
    from lazygrad.runtime.cuda import nvrtc

    def failure(path):
        try:
            nvrtc.compile_cubin(Source("saved", path.read_text()), int(path.parent.name))
        except CompileError as error:
            return f"{path}: {error}"
        return None

    paths = sorted(Path(folder).glob("*/*.cu"))
    if nvrtc.version()[0] != major:
        return f"NVRTC {nvrtc.version()} was loaded, not {major}"
    if not paths:
        return f"{folder} has no kernels"
    with ThreadPoolExecutor(usable_cores()) as threads:
        failures = list(filter(None, threads.map(failure, paths)))
    cards = ", ".join(f"sm_{x}" for x in sorted({int(path.parent.name) for path in paths}))
    print(f"NVRTC {major} compiled {len(paths) - len(failures)} of {len(paths)} kernels, for {cards}")
    return "\n".join(failures) or None


if __name__ == "__main__":
    sys.exit(compile_all(int(sys.argv[1]), sys.argv[2]))
