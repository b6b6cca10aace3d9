"""Symbolic differentiation: a graph in, the graph of its gradients out."""
