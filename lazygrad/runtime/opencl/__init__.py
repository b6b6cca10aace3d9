"""The OpenCL runtime, on pyopencl."""
