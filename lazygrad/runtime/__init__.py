"""Kernel text to binaries, memory and launches, on each backend. Nothing here knows about graphs."""
