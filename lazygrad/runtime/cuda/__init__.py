"""The CUDA runtime, on cuda-bindings or PyCUDA."""
