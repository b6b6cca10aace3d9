"""Gradient history, and the backward pass that walks it."""
