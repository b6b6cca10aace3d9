"""Sparse tensors in the layouts COO, CSR and CSC, and their products."""

from lazygrad.sparse.arithmetic import addmm, log_softmax, mm, sampled_addmm, softmax, sum

__all__ = ["addmm", "log_softmax", "mm", "sampled_addmm", "softmax", "sum"]
