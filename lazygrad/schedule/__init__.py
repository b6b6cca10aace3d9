"""Turns a graph into ordered groups of fused loops, with memory assigned."""
