"""Views and writes: how tensors that share a storage see each other's changes."""
