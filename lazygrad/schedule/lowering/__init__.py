"""Turns a graph into loops: picks the nodes that get a buffer, and inlines all others."""
