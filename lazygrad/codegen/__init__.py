"""Turns one fused loop into kernel IR, and that into source text. It needs no device."""
