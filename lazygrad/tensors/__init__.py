"""The `Tensor` class: the core's state, joined with the methods of each family of operations."""
