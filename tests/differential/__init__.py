"""Writes programs over the public API, and compares them with PyTorch. docs/testing.md describes it."""
