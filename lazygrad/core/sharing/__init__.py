"""Memory that tensors share with NumPy, other libraries, native code and other processes."""
