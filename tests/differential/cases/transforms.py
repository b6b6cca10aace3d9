"""Programs under `vmap`, `jvp` and `vjp`."""

PROGRAMS = {
    "what a transform overwrites gets a gradient of zeros": """
        def program():
            x, y = new(1, [3, 4]).requires_grad_(), new(2, [3, 4]).requires_grad_()
            for function in (vmap(T.Tensor.copy_), vmap(jvp(70, T.Tensor.copy_))):
                read(*gradients(53, function(x + 1, y), [x, y], second=True))

        RUNS = [{}]
    """,
    "an item keeps its gaps under an inner transform": """
        def program():
            def function(u):
                y = u * u
                y.contiguous()[1:].mul_(2)
                return y

            for inner in (jvp(1, function), vjp(2, function), jvp(1, vjp(2, function))):
                read(row_major(vmap(inner, 1)(new(8, [3, 4]))))

        RUNS = [{}]
    """,
    "full_like keeps the place of a batch": """
        def program():
            read(vmap(lambda u: T.full_like(u.T, 2), 1, 1)(new(13, [2, 3, 4])))

        RUNS = [{}]
    """,
    "the tangent of the mean of nothing is NaN": """
        def program():
            read(jvp(92, lambda u: u.mean(0))(new(1, [0, 2])), jvp(92, T.mean)(new(1, [0])))

        RUNS = [{}]
    """,
    "a write through detach under a transform may reach a leaf": """
        def program():
            def function(u):
                u.detach()[1:] = 2
                return u * u

            x = new(94, [3, 3]).requires_grad_()
            read(vjp(43, vmap(function, 1))(x[1:]), x, jvp(1, function)(x), x)

        RUNS = [{}]
    """,
    "a result of jvp that views an array keeps its history": """
        def program():
            x = T.from_numpy(array(35, [3, 4], 'float32')).requires_grad_()
            a = exportable(x).numpy()
            read(vjp(31, jvp(97, lambda u: u[1:]))(x), a)

        RUNS = [{}]
    """,
    "a jitted function leaves a batch of a leaf in the history of an inner gradient": """
        @jit
        def step(v0):
            return vmap(jvp(49, vjp(52, lambda u: u.amax([0]).reshape(()))), 0, 1)(v0).detach()

        def program():
            read(row_major(step(new(19, [2]).requires_grad_())))

        RUNS = [{}] * 3
    """,
    "a write to the argument of an inner gradient reaches the caller": """
        def program():
            x = new(11, [2, 3])
            read(vmap(vjp(97, lambda u: u.data[1:].zero_().sum() * u))(x), x)

        RUNS = [{}]
    """,
    "no elements overlap in a batch of none": """
        def program():
            v0 = new(58, []).as_strided([0, 2], [1, 0], 0)
            read(row_major(jvp(78, vmap(lambda u: u.index_fill_(0, places(27, [3], 2), 1)))(v0)))
            read(row_major(vmap(lambda u: u.copy_(u + 1).mul_(2))(v0)), new(1, [2]))

        RUNS = [{}]
    """,
    "an infinite tangent stays infinite": """
        def program():
            x, w = T.tensor([[0.0, 1.0, 4.0], [2.0, 0.0, 1.0]]), T.tensor([T.inf, 1.0, -T.inf])
            read(jvp(1, lambda u, v: (u + 1) / v)(x, x.clone()), jvp(2, lambda u: u.sqrt().amax(1))(x))
            read(jvp(3, lambda u: F.batch_norm(u, None, None, w, x[0], training=True, eps=1.0))(x.repeat(2, 1)))

        RUNS = [{}]
    """,
    "the maximum of a NaN has the tangent of the second operand": """
        def program():
            x, y = T.tensor([T.nan, 1.0, 2.0, 3.0]), T.tensor([1.0, T.nan, 2.0, 1.0])
            read(jvp(1, T.maximum)(x, y), jvp(2, T.minimum)(x, y))

        RUNS = [{}]
    """,
    "the bounds compare a rounded value with bools": """
        def program():
            read(jvp(27, lambda u: T.maximum(u.exp() + 1.5, new(63, [3, 5], 'bool')))(new(1, [3, 5])))

        RUNS = [{}]
    """,
    "the tangent of a gradient that is zero everywhere has a gradient": """
        def program():
            x = new(1, [2, 2, 4, 4]).requires_grad_()
            for function in (lambda u: F.max_pool2d(u, 2), lambda u: F.avg_pool2d(u, 2)):
                for outer in (jvp(2, vjp(3, function)), vmap(vjp(3, function)), vjp(3, vmap(function))):
                    read(*gradients(4, outer(x), [x], second=True))
            read(*gradients(4, jvp(2, vjp(3, T.relu), apart=True)(x)[1], [x], second=True))

        RUNS = [{}]
    """,
    "the tangent of a linear function has a history to its argument": """
        def program():
            x, w = new(1, [3, 3]).requires_grad_(), new(2, [3, 3])
            for function in (lambda u: u * 2, lambda u: u @ w, lambda u: (u * u).zero_()):
                read(*gradients(3, jvp(4, function, apart=True)(x)[1], [x], second=True))

        RUNS = [{}]
    """,
    "vmap in chunks joins them, even if there is one": """
        def program():
            x = new(1, [2, 3])
            y, z = vmap(lambda u: u, 1, 0, chunk_size=3)(x), vmap(lambda u: u * 2, 1, 1, chunk_size=2)(x)
            y.zero_()
            read(x, y, z)

        RUNS = [{}]
    """,
    "a result of jvp that is a view of its argument shares its history": """
        def program():
            w = new(1, [3, 4]).requires_grad_()
            x = w * 2
            jvp(2, lambda u: u[1:], apart=True)(x)[0].mul_(w[:2])
            read(x, *gradients(3, x, [w]))

        RUNS = [{}]
    """,
    "the bounds follow a scatter in the tangent of a gradient": """
        def program():
            read(jvp(1, vjp(2, lambda u: (u * T.arange(1, 5)).sort(stable=True).values.mul(0.1).exp()))(
                T.tensor([1.0, 2.0, 3.0, 1.0])
            ))

        RUNS = [{}]
    """,
    "an argument that vmap writes to is in the history of the result": """
        def program():
            v0, v1 = new(42, [3, 4]), new(39, [3, 4]).requires_grad_()
            read(*gradients(39, vmap(lambda u, w: u.add_(w) * 3, 1, 0)(v0, v1), [v0, v1]))

        RUNS = [{}]
    """,
    "a write makes the tangent of a dual differ between items": """
        def program():
            read(row_major(vmap(jvp(67, lambda u: u.mul_(u.sum()) * 2), 1, 0)(new(70, [2, 3]))))

        RUNS = [{}]
    """,
    "nested maps read an array that a jitted function has written to": """
        def program():
            a0 = array(76, [2, 3, 4], 'int16')
            step = jit(lambda x: row_major(vmap(vmap(lambda u: u[:2] * 2, 1, 0), 1, 0)(x.mul_(2))))
            read(step(T.from_numpy(a0)), a0)

        RUNS = [{}]
    """,
    "vmap over a later axis keeps the history and the strides of its argument": """
        def program():
            v0 = new(0, [3, 4, 5]).requires_grad_()
            v1 = row_major(vmap(lambda u: u.flatten().add_(1) * u.sum(), 1)(v0))
            read(v0, v1, *gradients(1, v1, [v0]))

        RUNS = [{}]
    """,
    "vmap may round a number beside a half-precision item of no dimensions": """
        def program():
            read(vmap(lambda u: u * 127 * 259, 0, 0)(new(94, [2], 'bfloat16')))

        RUNS = [dict()]
    """,
}
