"""Fits a loop to its target by a cost model: tiles, split sums and staged operands."""
