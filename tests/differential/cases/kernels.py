"""Programs about the results of kernels, at awkward sizes and values."""

PROGRAMS = {
    "a crop starts at a constant that is also a result": """
        def program():
            v0 = new(82, [3, 3, 3], 'int8')
            v1 = T.cat([v0 * 2, v0])
            v2 = v1.sum().zero_()
            v3 = F.conv2d(v1.transpose(0, 1), new(87, [16, 3, 1, 1], 'int8'), stride=2)
            read(v2, v3)

        RUNS = [{}]
    """,
    "a quotient of products of run-time sizes, in a gather": """
        def program(n0, n1, c0):
            v0 = new(0, [n1, n1, 33]) @ new(1, [33, n0])
            v1 = v0.index_select(1, places(2, [n1], n1))
            v1.sub_(v1.amax(0, keepdim=True))
            part(v1, 0, c0, 2).fill_(1)
            read(v0.cumsum(0), v0.var(2, correction=0), v1)

        RUNS = [dict(n0=9, n1=2, c0=0), dict(n0=9, n1=8, c0=4), dict(n0=15, n1=8, c0=3), dict(n0=2, n1=8, c0=3)]
    """,
    "a quotient of products of run-time sizes, in a convolution": """
        def program(n0, n1, n2):
            v0 = F.conv2d(new(0, [n2, n1, n1, n0]), new(1, [n0, n1, 1, 1]))
            read(v0, v0 - v0 * 4)

        RUNS = [dict(n0=2, n1=32, n2=8), dict(n0=2, n1=1, n2=8), dict(n0=4, n1=31, n2=3)]
    """,
    "a narrowed last element of a row leaves the next row alone": """
        def program(n0):
            v0, v1 = new(0, [n0, n0, n0], "bfloat16"), new(1, [5, n0], "int64")
            read(v0 + v0.mT, T.cat([v0[0] * 2, v0[1, 3:], v0[2]]) * 3)
            for dtype in (T.int32, T.int16, T.int8, T.bool):
                read((v1 + v1[0]).to(dtype), (v0 + v0.mT).long().to(dtype))

        RUNS = [dict(n0=17)]
    """,
    "a key with an infinite element gives no NaN in float32 attention": """
        def program():
            q, k, v = new(0, [2, 9, 16]).abs() + 1, new(1, [2, 31, 16]), new(2, [2, 31, 16])
            k[:, 3, 5] = -T.inf
            read(F.scaled_dot_product_attention(q, k, v), (q @ k.mT).softmax(-1) @ v)

        RUNS = [{}]
    """,
    "an einsum of bools that sums over nothing longer than 1": """
        def program():
            read(T.einsum('...ij,...kj->...ki', new(0, [3, 3, 1], 'bool'), new(1, [3, 2, 1], 'bool')))

        RUNS = [{}]
    """,
    "a maximum of negated integers keeps each negation on Hopper": """
        def program(dtype):
            v0 = new(84, [64, 8], dtype, odd=True)
            for v1 in (-v0, 0 - v0, v0 * -1, ~v0 + 1, (5 - v0) - 5, -v0 // 1, (-v0.long()).to(v0.dtype)):
                read(v1.argmax(1), v1.amin(1), v1[:, 0] == v0[:, 1], T.where(v1[:, 1] < v1[:, 2], v1[:, 2], 0))

        RUNS = [dict(dtype=name) for name in ('int16', 'int32')]
    """,
    "a row whose only key is masked gives NaN on PoCL": """
        def program():
            v0, v1, v2 = new(1, [2, 1, 2]), new(2, [2, 1, 2]), new(3, [2, 1, 2])
            read((v0 @ v1.mT).masked_fill(T.arange(1) - T.arange(1)[:, None] > -1, -T.inf).softmax(-1) @ v2)

        RUNS = [{}]
    """,
    "a norm over a long row of short runs keeps its digits": """
        def program(n):
            v0 = new(68, [n]).index_put((places(57, [n], n),), lasting(29, [n], 'float32'), accumulate=True)
            read(F.layer_norm(v0.repeat_interleave(2, 0), [2 * n], new(50, [2 * n]), new(35, [2 * n]), eps=1.0))

        RUNS = [dict(n=17000)] * 4
    """,
    "a reduction of constant zeros, stored alone and in a row, aborts LLVM": """
        def program():
            for v0 in new(21, [0, 32]).sum(0), new(22, [32], 'int32') * 0:
                v1 = (v0 > 1).any(0, keepdim=True).float() + 1
                read(v1.index_select(0, places(0, [32], 1)), v1)

        RUNS = [{}]
    """,
    "the absolute value of the lowest int16 wraps on Hopper": """
        def program():
            v0 = (new(1, [8, 3], 'int16') << 14).abs()
            read(v0.int(), v0 >> 2, v0.sign(), v0.argmin(1))

        RUNS = [{}]
    """,
    "a sum may round its scalar to half precision": """
        def program():
            read(T.tensor(2781) + new(1, [9], 'float16'))

        RUNS = [dict()]
    """,
    "a transposed convolution of no images may give no pixels": """
        def program():
            read(F.conv_transpose2d(new(1, [0, 3, 0, 2], 'float32'), new(2, [3, 5, 2, 2], 'float32'), stride=2))
            read(new(3, [2], 'float32'))

        RUNS = [dict()]
    """,
    "an empty tensor may be rolled or scanned along a dimension that it lacks": """
        def program(n0):
            v0 = new(66, [1, n0, 4]).squeeze(0) if n0 == 0 else new(66, [1, n0, 4])
            read(v0.roll(1, 2), *v0.cummax(2), *v0.cummin(2))

        RUNS = [dict(n0=0), dict(n0=2)]
    """,
    "a product whose running total passes 2**24, where each odd term is a tie": """
        def program():
            v0 = new(19, [16, 3, 7, 7], odd=True).expand(3, 16, 3, 7, 7)
            v1 = v0.gather(3, places(25, v0.shape, 7)).flatten(0, 3)
            read(v1.mT @ v1)

        RUNS = [{}]
    """,
    "a sum added in place, which PoCL 7.1 added twice when it specialized work-groups": """
        def program(n0):
            v0 = new(1, [2, 1, 16], 'bfloat16')
            v1 = new(2, [2, 1, n0], 'bfloat16')
            v2 = new(3, [2, n0, 16], 'bfloat16')
            v0 += v1 @ v2
            read(v0)

        RUNS = [dict(n0=7), dict(n0=128), dict(n0=300)]
    """,
    "floats that are seen as int64 and fill half of a vector, on which LLVM 22 aborted": """
        def program():
            v0, v1 = new(1, [8], 'float32').view(T.int64), new(2, [4], 'int64')
            read(T.stack([v0, v1]))
            read(T.stack([v0, v1, v1, v1]))

        RUNS = [{}]
    """,
    "the logarithms of rows that follow a row of NaN, which PoCL 7.1 skipped": """
        def program(n0):
            v0 = new(1, [64, n0], 'float32')
            v0[16] = T.nan
            read(v0)
            v1 = (v0 - v0.amax(1, keepdim=True)).exp().sum(1).log()
            read(v1, v0.log_softmax(1))

        RUNS = [dict(n0=7), dict(n0=128), dict(n0=300)]
    """,
}
