"""Prints kernel IR as LLVM IR, CUDA C or OpenCL C."""
