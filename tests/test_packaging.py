"""The wheel and the sdist are complete, and work when they are installed far from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
from conftest import EVERYWHERE

import lazygrad
from lazygrad.graph.registry import BACKENDS
from lazygrad.runtime.extras import EXTRAS

ROOT = Path(__file__).parents[1]
slow = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")
pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no clone")
EXPORT = "import lazygrad as t; t.export(t.nn.Linear(2, 2), t.ones(2), 'exported'); print(t.__file__)"


def run(*line, cwd):
    environment = {name: x for name, x in os.environ.items() if not name.startswith(("PYTHON", "LAZYGRAD_", "GIT_"))}
    environment |= {"LAZYGRAD_CACHE": str(cwd / "cache")}
    result = subprocess.run(line, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def files():
    """Those that git has or would add."""
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")
    return {name for name in names if (ROOT / name).is_file()}


@pytest.fixture(scope="module")
def repository(files, tmp_path_factory):
    """A repository of the files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for arguments in ["init"], ["add", "--all"], ["commit", "--message", "Add everything"]:
        run(*git, *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def built(repository):
    """The sdist, and the wheel that is built from it."""
    run(sys.executable, "-m", "build", cwd=repository)
    stem = f"dist/lazygrad-{lazygrad.__version__}"
    return repository / f"{stem}.tar.gz", repository / f"{stem}-py3-none-any.whl"


def test_advice_names_the_packages_of_each_extra():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    advised = EXTRAS | {name: list(x.packages) for name, x in BACKENDS.items() if x.device_type != "cpu"}
    assert {name: declared[name] for name in advised} == advised


def test_nothing_says_to_install_the_project_from_an_index(files):
    texts = [name for name in files if name.endswith((".py", ".md")) and not name.startswith("tests/")]
    advice = re.compile(r"install +['\"]?lazygrad(?![-\[]| *@)|lazygrad\[[^]]*\](?! *@)")
    assert [name for name in texts if advice.search((ROOT / name).read_text(encoding="utf-8"))] == []


@slow
def test_the_archives_hold_every_file(built, files):
    with tarfile.open(built[0]) as sdist:
        assert files - {name.partition("/")[2] for name in sdist.getnames()} == {".gitignore"}
    with zipfile.ZipFile(built[1]) as wheel:
        about = f"lazygrad-{lazygrad.__version__}.dist-info/"
        package = {name for name in wheel.namelist() if not name.startswith(about)}
        assert package == {name for name in files if name.startswith("lazygrad/")} and "lazygrad/py.typed" in package
        assert b"License-Expression: MIT\n" in wheel.read(about + "METADATA")
        assert wheel.read(about + "licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()


@slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_installation_trains_a_model(source, request, repository, tmp_path):
    requirement = request.getfixturevalue("built")[1] if source == "wheel" else f"git+{repository.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/lazygrad"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", requirement, cwd=tmp_path)
    assert float(run(command, "demo", cwd=tmp_path).rpartition("test accuracy: ")[2]) > 0.97
    assert "Default device: cpu" in run(command, "devices", cwd=tmp_path)
    assert run(command, "--version", cwd=tmp_path) == f"lazygrad {lazygrad.__version__}\n"
    assert Path(run(python, "-c", EXPORT, cwd=tmp_path).strip()).is_relative_to(tmp_path)
    shutil.rmtree(tmp_path / "venv")  # it is large, and pytest keeps the folders of earlier runs
