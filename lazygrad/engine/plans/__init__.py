"""Compiles recorded calls into plans, keeps those in memory and on disk, and binds them to sizes."""
