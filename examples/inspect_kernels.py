"""Show one expression as CUDA, OpenCL and LLVM source. Nothing is launched for it, so no GPU is needed."""

import lazygrad as torch


def main():
    x, bias = torch.realize(torch.randn(1024, 1024), torch.randn(1024))
    y = torch.relu(x * 2 + bias)
    for backend in "cuda", "opencl", "llvm":
        for kernel in torch.kernels(y, backend=backend):
            print(f"===== {backend}: {kernel.name} =====")
            print(kernel.source)


if __name__ == "__main__":
    main()
