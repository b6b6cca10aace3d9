"""Runs calls under `vmap`, forward mode and the gradients nested in them. `level.py` has the design."""
