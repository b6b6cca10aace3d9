"""Programs with first and second gradients."""

PROGRAMS = {
    "the gradient of nan_to_num keeps a NaN": """
        def program():
            v0 = T.tensor([T.nan, T.inf, 1.0], requires_grad=True)
            read(*gradients(0, v0.nan_to_num(1, 2, -2) * v0, [v0]))

        RUNS = [{}]
    """,
    "the gradient of a remainder does not need the dividend": """
        def program():
            v0, v1 = new(0, [9]).requires_grad_(), (new(1, [9]) * 2 + 1).requires_grad_()
            read(*gradients(2, (v0 * 5) % v1, [v0, v1]))
            v2 = v0 % -3
            v0.detach().add_(1)
            read(*gradients(3, v2, [v0]))

        RUNS = [{}]
    """,
    "a consumer with no tile on Hopper loads nothing for its epilogue": """
        def program():
            v0, v1 = (new(n, [2, 2, 128, 128], 'float16').requires_grad_() for n in (0, 1))
            v2 = (v0 @ v1.mT * 0.03125).tril(4).softmax(-1) @ v1
            [_, v3] = gradients(66, v2.movedim(1, 3), [v0, v1], create_graph=True)
            read(*gradients(94, v3, [v0, v1], second=True))

        RUNS = [{}]
    """,
    "the scores may be changed after cross entropy, and so may a batch that a product folds": """
        def program():
            v0, v1 = new(0, [2, 3, 4]).requires_grad_(), new(1, [5, 3]).requires_grad_()
            v2 = v0 * 2
            v3 = F.linear(v2.mT, v1)
            v4 = F.cross_entropy(v3, places(2, [2, 5], 4))
            v2.zero_(), v3.zero_()
            read(*gradients(3, v4, [v0, v1]))

        RUNS = [{}]
    """,
    "a norm's second gradient rounds the term of its statistics apart": """
        def program():
            v0, v1 = (new(seed, [63], 'bfloat16').requires_grad_() for seed in (20, 7))
            v2 = F.layer_norm(v0, [63], new(36, [63], 'bfloat16'), v1, eps=1.0)
            v3, _ = gradients(34, v2, [v0, v1], create_graph=True)
            read(*gradients(1, v3, [v0], second=True))

        RUNS = [{}]
    """,
    "other composites round the terms of their second gradients apart too": """
        def program(n):
            v0 = new(3, [n, 3], 'float16').requires_grad_()
            v1 = v0 - v0.flip(1) + new(9, [n, 3], 'float16')
            for v2 in F.silu(v1), v1.softmax(1), F.cross_entropy(v1, places(3, [n], 3), reduction='none')[:, None]:
                [v3] = gradients(20, v2 * v0, [v0], create_graph=True)
                read(*gradients(45, v3, [v0], second=True))

        RUNS = [dict(n=2000)]
    """,
    "the second gradient of a mean of nothing is zero": """
        def program():
            v0, v1 = new(94, [3, 0]).requires_grad_(), new(23, [3]).requires_grad_()
            [v2] = gradients(45, v0.mean(1) * v1, [v0], create_graph=True)
            read(v0.mean(1), *gradients(42, v2, [v1], second=True))

        RUNS = [{}]
    """,
    "an infinite gradient of cross entropy is NaN at the target": """
        def program():
            v0 = new(51, [2, 3]).requires_grad_()
            read(*gradients(33, F.cross_entropy(v0, places(96, [2], 3), reduction='none') * T.inf, [v0]))

        RUNS = [{}]
    """,
    "the last NaN of a pooling window gets its gradient": """
        def program():
            v0 = (new(12, [1, 4, 6], 'bfloat16') * T.inf).requires_grad_()
            read(*gradients(32, F.max_pool2d(v0, 2, 2, 1), [v0]))

        RUNS = [{}]
    """,
    "attention over the windows of another's result, with shared keys": """
        def program():
            v0, v1 = new(45, [2, 2, 4, 8]).requires_grad_(), new(75, [2, 2, 4, 8])
            v2 = F.scaled_dot_product_attention(v0, v1, v1 - 1, scale=0.02).unfold(3, 3, 2)
            v3, v4 = new(19, [2, 2, 1, 5, 3]), new(56, [2, 2, 1, 5, 3]).requires_grad_()
            v5 = F.scaled_dot_product_attention(v2, v3, v4, is_causal=True, enable_gqa=True)
            read(v5, *gradients(13, v5, [v0, v4]))

        RUNS = [{}]
    """,
}
