"""Dtypes, index expressions, the graph of primitives, and descriptions of the machines that run it."""
