"""`jit`: runs a function once while watching what it touches, and from then on replays its plan alone.

A replay is used only while its guards hold. A call that no replay fits is traced, or runs as plain Python
once traces have stopped paying. Both give the plain function's results. Start reading at `jitted` in `function.py`.
"""
