"""Merges loops into kernels, and gives each its final shape."""
