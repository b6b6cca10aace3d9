"""Programs with a bad index or divisor."""

PROGRAMS = {
    "a refused scatter keeps a negative zero": """
        def program():
            v0 = -T.zeros(3)
            all_or_nothing(attempt, v0, lambda: v0.scatter_add_(0, computed(T.tensor([0, 7])), T.ones(2)))
            read(v0)

        RUNS = [{}]
    """,
    "a zero among many divisors that the host knows raises at the call": """
        def program():
            v0 = divisors(90, [70000], T.uint8, 70000)
            at_once(lambda: v0 % v0)
            read(v0)

        RUNS = [dict()]
    """,
    "a view sees the error of a replayed write that changes nothing": """
        def program():
            v0 = new(76, [2], 'float32') + 1
            v1 = v0.unsqueeze(0)
            v2 = computed(misplaced(60, v1.shape, 1, 2))
            all_or_nothing(attempt, v1, lambda: jit(lambda x, p: x.copy_(x.gather(0, p)))(v1.detach(), v2))
            read(v0, v1)

        RUNS = [dict(), dict()]
    """,
}
