"""`jit`: runs a function once while watching what it touches, and from then on replays its plan alone.

A replay is used only while its guards hold. Whatever cannot be replayed is traced again, which gives the same
results as the plain function.
"""
