"""Programs about views, strides and shared storage."""

PROGRAMS = {
    "a gather of no elements is row-major": """
        def program():
            v0 = new(34, [0, 1], 'float64')
            read(v0.gather(1, places(22, v0.shape, 1)), new(1, [2]))

        RUNS = [{}]
    """,
    "empty tensors have PyTorch's strides": """
        def program():
            a0 = array(1, [2, 0, 3], 'float32')
            read(T.tensor(a0), T.from_numpy(a0), dlpack_tensor(a0), T.ones(0, 1, 3) * 2, new(1, [2]))

        RUNS = [{}]
    """,
    "a view of a view of storage that has grown": """
        def program():
            v0 = new(62, [2, 2, 2], 'float32').flatten(0, 1)
            v1 = v0.unsqueeze(1)
            resize(v1, [3, *v1.shape])
            v0.view(-1).relu_()
            read(v0, v1)

        RUNS = [{}]
    """,
    "DLPack starts a storage at the first element": """
        def program():
            v0 = new(1, [5])
            v1 = dlpack_tensor(exportable(v0[2:]))
            v1.mul_(2)
            layout(v1)
            read(v0, v1)

        RUNS = [{}]
    """,
    "a view follows its base when that is transposed without history": """
        def program():
            v0 = new(0, [3, 3]).requires_grad_()
            v1 = v0.as_strided([3, 3], [1, 3])
            with T.no_grad(): v0.transpose_(1, 0)
            read(*gradients(1, v1, [v0]))

        RUNS = [{}]
    """,
    "an empty view with a stride of zero takes a write": """
        def program():
            v0 = new(0, [4])
            v0.as_strided([0, 2], [1, 0]).copy_(new(1, [0, 2]))
            read(v0)

        RUNS = [{}]
    """,
    "a view's gradient reaches a base that was transposed in place after it": """
        def program():
            v0 = new(29, [2, 3]).requires_grad_() * 2
            v1 = v0.expand(2, *v0.shape)
            read(*gradients(35, v1, [v0.transpose_(1, 0)]))

        RUNS = [{}]
    """,
    "a batch from an array has PyTorch's stride along an axis of one element": """
        def program():
            a0 = array(61, [1, 2, 1], 'float64').T
            read(T.from_numpy(a0)[places(34, [1, 2], 1)])

        RUNS = [{}]
    """,
    "an empty tensor keeps its strides through DLPack": """
        def program():
            v0 = new(68, [1], 'float32')
            read(v0, dlpack_tensor(exportable(v0[1::2])))

        RUNS = [dict()]
    """,
}
