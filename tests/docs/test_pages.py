"""The pages' samples run and print what they show, their links lead somewhere, and the API reference is current."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import EVERYWHERE

ROOT = Path(__file__).parents[2]
AT_THE_TOP = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"]
PATHS = [*(ROOT / name for name in AT_THE_TOP), *sorted(ROOT.glob("docs/*.md"))]
PAGES = {path.name: path.read_text(encoding="utf-8") for path in PATHS}
SAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
BETWEEN = "--- next sample ---"


def require_the_chat_model():
    if not EVERYWHERE:
        pytest.skip("LAZYGRAD_TEST_ALL=1 runs it")
    from language import SMOLLM, downloaded  # which imports transformers

    downloaded(SMOLLM)


@pytest.mark.parametrize("name", [name for name, text in PAGES.items() if "```python" in text])
def test_samples_print_what_the_page_shows(name, tmp_path):
    """A page's samples are one program. A text block right after a sample is its output."""
    if name == "language-models.md":
        require_the_chat_model()
    if name == "distributed.md":  # its samples run as a group of one rank
        pytest.importorskip("mpi4py")
    samples, shown = zip(*SAMPLE.findall(PAGES[name]), strict=True)
    program = f"print({BETWEEN!r})\n".join(samples)
    environment = os.environ | {"LAZYGRAD_BACKEND": "cpu", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for got, want in zip(result.stdout.split(f"{BETWEEN}\n"), shown, strict=True):
        assert got == want or not want


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files_and_headings(name):
    folder = ROOT if name in AT_THE_TOP else ROOT / "docs"
    links = [(target or name, anchor) for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", PAGES[name])]
    assert [target for target, _ in links if not (folder / target).exists()] == []
    assert [(target, anchor) for target, anchor in links if anchor and anchor not in anchors(folder / target)] == []


def test_api_reference_is_current():
    render = runpy.run_path(str(ROOT / "docs/generate_api.py"))["render"]
    assert render().splitlines() == PAGES["api.md"].splitlines(), "run `make docs`"
