import io
import sys

import pytest

import lazygrad
from lazygrad.runtime import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "patience", "shows"), [(Terminal, 0, True), (Terminal, 1e9, False), (io.StringIO, 0, False)]
)
def test_only_a_long_wait_shows_and_only_on_a_terminal(cache, monkeypatch, stream, patience, shows):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(progress, "QUIET_SECONDS", patience)
    monkeypatch.setenv("TERM", "xterm")
    lazygrad.arange(1301 + shows, device="cpu").sin().realize()
    text = sys.stderr.getvalue()
    assert ("writing kernel 1 of 1" in text, "compiling kernel 1 of 1" in text, bool(text)) == (shows,) * 3
    assert not shows or text.endswith("\x1b[?7l\x1b[K\x1b[?7h\x1b8")  # it erases itself
