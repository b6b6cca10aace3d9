"""Programs under `jit`."""

PROGRAMS = {
    "a write under a mask with no dimensions reads nothing": """
        @jit
        def step(v0, v1):
            v0[v0 > 0] = 7
            v1[:, v0 > 0] = 5

        def program():
            v0, v1 = new(0, []), new(1, [2, 3])
            step(v0, v1)
            read(v0, v1, v1[v0 > 0], v1[1, v0 > 0, [0]])

        RUNS = [{}] * 4
    """,
    "an exponent that turns 0 under jit gives a gradient of exactly 0": """
        @jit
        def step(v0, c0):
            [v1] = gradients(49, v0**c0 * v0.detach().log(), [v0])
            return [v1]

        def program(c0):
            read(*step(new(65, [2, 2, 2]).requires_grad_(), c0))

        RUNS = [dict(c0=1), dict(c0=0)]
    """,
    "a jitted function writes to a part of a gradient whose values show that it is not expanded": """
        @jit
        def step(v0):
            def f(u0):
                return F.scaled_dot_product_attention(u0 + 2, new(62, [2, 2, 7, 8]), new(39, [2, 2, 7, 8]))
            v1 = vmap(vjp(46, f), 2, 0)(v0).reshape(1, -1)
            v1[:, 1:4].fill_(1)
            return [v1.clone()]

        def program():
            read(*step(new(86, [2, 2, 3, 5, 8])))

        RUNS = [{}, {}, {}]
    """,
    "jit takes a view that has outlived a dual level anew in each call": """
        @jit
        def step(v0, v1):
            return [v0 + v1]

        def program():
            read(*step(*dual(48, lambda u0: u0.data.reshape(-1), apart=True)(new(62, [2, 2]))))

        RUNS = [{}, {}, {}]
    """,
    "under jit, a write to a view gives its base a history": """
        @jit
        def step(v0, v1):
            v2 = new(21, [*v1.shape]).requires_grad_()
            v1.unsqueeze_(0).mul_(v2)
            return gradients(44, v2 * 2 + v1, [v0, v2])

        def program():
            v0 = new(16, [2, 2, 2])
            read(*step(v0, v0.reshape(-1)))

        RUNS = [{}, {}]
    """,
}
