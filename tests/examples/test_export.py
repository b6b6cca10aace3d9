"""The exported network gives a C++ program the logits that Python gets."""

import re
import shutil
import subprocess

import pytest
from conftest import EVERYWHERE


@pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")
@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
def test_cpp_classifies_digits_as_python_does(run_example, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "c++ -std=c++11 -Wall -Wextra -pedantic -Werror")
    shown = run_example("export_mnist", "--epochs", "1")
    assert float(re.search("from Python's logits: (.*)", shown)[1]) < 1e-4
    assert float(re.search("test accuracy: (.*)", shown)[1]) > 0.9

    def complaint(*arguments):
        result = subprocess.run(["./classify_digits", *arguments], cwd=folder, capture_output=True, text=True)
        assert result.returncode == 1
        return result.stderr

    folder = tmp_path / "exported"
    (folder / "short.idx").write_bytes((folder / "images.idx").read_bytes()[:1000])
    assert "images.idx: that is not a file of weights" in complaint("images.idx", "images.idx")
    assert "mnist.h: it is not an IDX file" in complaint("mnist.weights", "mnist.h")
    assert "short.idx: it is truncated" in complaint("mnist.weights", "short.idx")
