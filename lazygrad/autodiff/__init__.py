"""Transforms of a graph by rule tables: into the graph of its gradients, of its tangents, or of a batch of it."""
