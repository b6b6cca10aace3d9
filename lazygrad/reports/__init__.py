"""Pages and graphs that show what the compiler made of a program."""

from lazygrad.reports.pending import explain, to_networkx
from lazygrad.reports.running import reporting

__all__ = ["explain", "reporting", "to_networkx"]
