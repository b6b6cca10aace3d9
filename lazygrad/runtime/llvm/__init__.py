"""The CPU runtime: LLVM's JIT, host memory and a native thread pool."""
