"""Assigns memory to the buffers of the fused loops."""
