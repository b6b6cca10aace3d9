"""Programs that PoCL 3.0 or 7.1 miscompiles under a GPU's schedules, so that Oclgrind checks those."""

PROGRAMS = {
    "a float16 sum over a run-time size": """
        def program(n0, n2):
            v0 = new(74, [n2, n0, 4], 'float16')
            v1 = new(92, [*v0.shape], 'float16')
            v2 = v0 + v1
            del v0, v1
            v3 = v2.sum([0, 1, 2])
            read(v3)

        RUNS = [
            dict(n0=2, n2=63),
            dict(n0=2, n2=2),
        ]
    """,
    "a float16 maximum over a run-time size": """
        @jit
        def step(v1):
            v2 = v1.unfold(1, min(2, v1.shape[1]), 3)
            del v1
            v3 = new(97, [v2.shape[-1], v2.shape[-1]], 'float16').requires_grad_()
            v4 = v2 + v2 @ v3
            del v2, v3
            v5 = v4.amax([1, 3])
            del v4
            return [v5]

        def program(c1, n0, n1):
            v0 = new(47, [n0, 3, n1, n1], 'float16')
            v1 = v0[..., : c1 + 1]
            [v5] = step(v1)
            read(v0, v1, v5)

        RUNS = [
            dict(c1=4, n0=1, n1=7),
            dict(c1=3, n0=8, n1=7),
        ]
    """,
    "two sums that take turns in shared memory": """
        def program(n0, n2):
            v0 = new(57, [n2, n0, 4], 'float32').requires_grad_()
            v1 = new(2, [*v0.shape], 'float32').requires_grad_()
            v2 = v0.mT @ v1
            v3 = -v2
            v4 = v3 + v3.sum(0, keepdim=True)
            [v5, v6] = gradients(35, v4, [v1, v3])
            del v3
            [v7] = gradients(80, v4, [v1])
            del v1
            read(v5, v6, v7)

        RUNS = [
            dict(n0=2, n2=2),
        ]
    """,
    "attention, whose sums take turns in shared memory": """
        def program(c1, n0, n1):
            v0 = new(33, [n0, n0, n0], 'float32')
            v1 = new(39, [*v0.shape[:-2], n1, v0.shape[-1]], 'float32')
            v2 = new(12, [*v0.shape[:-2], n1, v0.shape[-1]], 'float32')
            hidden = (T.arange(n1) - T.arange(v0.shape[-2])[:, None]) > c1 - 1
            v3 = (v0 @ v1.mT * 0.125).masked_fill(hidden, -T.inf).softmax(-1) @ v2
            del v0, v1, v2
            read(v3)

        RUNS = [
            dict(c1=1, n0=2, n1=2),
        ]
    """,
}
