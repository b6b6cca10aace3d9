"""Programs that once failed."""

import shutil

import pytest
from runtime.handwritten import run_python

from differential.checking import check

FOUND = {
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
    "a gather of no elements is row-major": """
        def program():
            v0 = new(34, [0, 1], 'float64')
            read(v0.gather(1, places(22, v0.shape, 1)), new(1, [2]))

        RUNS = [{}]
    """,
    "a crop starts at a constant that is also a result": """
        def program():
            v0 = new(82, [3, 3, 3], 'int8')
            v1 = T.cat([v0 * 2, v0])
            v2 = v1.sum().zero_()
            v3 = F.conv2d(v1.transpose(0, 1), new(87, [16, 3, 1, 1], 'int8'), stride=2)
            read(v2, v3)

        RUNS = [{}]
    """,
    "no elements overlap in a batch of none": """
        def program():
            v0 = new(58, []).as_strided([0, 2], [1, 0], 0)
            read(row_major(jvp(78, vmap(lambda u: u.index_fill_(0, places(27, [3], 2), 1)))(v0)))
            read(row_major(vmap(lambda u: u.copy_(u + 1).mul_(2))(v0)), new(1, [2]))

        RUNS = [{}]
    """,
    "empty tensors have PyTorch's strides": """
        def program():
            a0 = array(1, [2, 0, 3], 'float32')
            read(T.tensor(a0), T.from_numpy(a0), dlpack_tensor(a0), T.ones(0, 1, 3) * 2, new(1, [2]))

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
    "a view of a view of storage that has grown": """
        def program():
            v0 = new(62, [2, 2, 2], 'float32').flatten(0, 1)
            v1 = v0.unsqueeze(1)
            resize(v1, [3, *v1.shape])
            v0.view(-1).relu_()
            read(v0, v1)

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
    "a refused scatter keeps a negative zero": """
        def program():
            v0 = -T.zeros(3)
            all_or_nothing(attempt, v0, lambda: v0.scatter_add_(0, computed(T.tensor([0, 7])), T.ones(2)))
            read(v0)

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
    "vmap over a later axis keeps the history and the strides of its argument": """
        def program():
            v0 = new(0, [3, 4, 5]).requires_grad_()
            v1 = row_major(vmap(lambda u: u.flatten().add_(1) * u.sum(), 1)(v0))
            read(v0, v1, *gradients(1, v1, [v0]))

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
    "a narrowed last element of a row leaves the next row alone": """
        def program(n0):
            v0, v1 = new(0, [n0, n0, n0], "bfloat16"), new(1, [5, n0], "int64")
            read(v0 + v0.mT, T.cat([v0[0] * 2, v0[1, 3:], v0[2]]) * 3)
            for dtype in (T.int32, T.int16, T.int8, T.bool):
                read((v1 + v1[0]).to(dtype), (v0 + v0.mT).long().to(dtype))

        RUNS = [dict(n0=17)]
    """,
    "the gradient of nan_to_num keeps a NaN": """
        def program():
            v0 = T.tensor([T.nan, T.inf, 1.0], requires_grad=True)
            read(*gradients(0, v0.nan_to_num(1, 2, -2) * v0, [v0]))

        RUNS = [{}]
    """,
    "a key with an infinite element gives no NaN in float32 attention": """
        def program():
            q, k, v = new(0, [2, 9, 16]).abs() + 1, new(1, [2, 31, 16]), new(2, [2, 31, 16])
            k[:, 3, 5] = -T.inf
            read(F.scaled_dot_product_attention(q, k, v), (q @ k.mT).softmax(-1) @ v)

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
    "an einsum of bools that sums over nothing longer than 1": """
        def program():
            read(T.einsum('...ij,...kj->...ki', new(0, [3, 3, 1], 'bool'), new(1, [3, 2, 1], 'bool')))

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
    "a maximum of negated integers keeps each negation on Hopper": """
        def program(dtype):
            v0 = new(84, [64, 8], dtype, odd=True)
            for v1 in (-v0, 0 - v0, v0 * -1, ~v0 + 1, (5 - v0) - 5, -v0 // 1, (-v0.long()).to(v0.dtype)):
                read(v1.argmax(1), v1.amin(1), v1[:, 0] == v0[:, 1], T.where(v1[:, 1] < v1[:, 2], v1[:, 2], 0))

        RUNS = [dict(dtype=name) for name in ('int16', 'int32')]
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
    "a row whose only key is masked gives NaN on PoCL": """
        def program():
            v0, v1, v2 = new(1, [2, 1, 2]), new(2, [2, 1, 2]), new(3, [2, 1, 2])
            read((v0 @ v1.mT).masked_fill(T.arange(1) - T.arange(1)[:, None] > -1, -T.inf).softmax(-1) @ v2)

        RUNS = [{}]
    """,
    "the second gradient of a mean of nothing is zero": """
        def program():
            v0, v1 = new(94, [3, 0]).requires_grad_(), new(23, [3]).requires_grad_()
            [v2] = gradients(45, v0.mean(1) * v1, [v0], create_graph=True)
            read(v0.mean(1), *gradients(42, v2, [v1], second=True))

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
    "an exponent that turns 0 under jit gives a gradient of exactly 0": """
        @jit
        def step(v0, c0):
            [v1] = gradients(49, v0**c0 * v0.detach().log(), [v0])
            return [v1]

        def program(c0):
            read(*step(new(65, [2, 2, 2]).requires_grad_(), c0))

        RUNS = [dict(c0=1), dict(c0=0)]
    """,
    "a view's gradient reaches a base that was transposed in place after it": """
        def program():
            v0 = new(29, [2, 3]).requires_grad_() * 2
            v1 = v0.expand(2, *v0.shape)
            read(*gradients(35, v1, [v0.transpose_(1, 0)]))

        RUNS = [{}]
    """,
    "an infinite gradient of cross entropy is NaN at the target": """
        def program():
            v0 = new(51, [2, 3]).requires_grad_()
            read(*gradients(33, F.cross_entropy(v0, places(96, [2], 3), reduction='none') * T.inf, [v0]))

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
    "a zero among many divisors that the host knows raises at the call": """
        def program():
            v0 = divisors(90, [70000], T.uint8, 70000)
            at_once(lambda: v0 % v0)
            read(v0)

        RUNS = [dict()]
    """,
    "an empty tensor keeps its strides through DLPack": """
        def program():
            v0 = new(68, [1], 'float32')
            read(v0, dlpack_tensor(exportable(v0[1::2])))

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
    "vmap may round a number beside a half-precision item of no dimensions": """
        def program():
            read(vmap(lambda u: u * 127 * 259, 0, 0)(new(94, [2], 'bfloat16')))

        RUNS = [dict()]
    """,
    "an empty tensor may be rolled or scanned along a dimension that it lacks": """
        def program(n0):
            v0 = new(66, [1, n0, 4]).squeeze(0) if n0 == 0 else new(66, [1, n0, 4])
            read(v0.roll(1, 2), *v0.cummax(2), *v0.cummin(2))

        RUNS = [dict(n0=0), dict(n0=2)]
    """,
    "the last NaN of a pooling window gets its gradient": """
        def program():
            v0 = (new(12, [1, 4, 6], 'bfloat16') * T.inf).requires_grad_()
            read(*gradients(32, F.max_pool2d(v0, 2, 2, 1), [v0]))

        RUNS = [{}]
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
    "attention over the windows of another's result, with shared keys": """
        def program():
            v0, v1 = new(45, [2, 2, 4, 8]).requires_grad_(), new(75, [2, 2, 4, 8])
            v2 = F.scaled_dot_product_attention(v0, v1, v1 - 1, scale=0.02).unfold(3, 3, 2)
            v3, v4 = new(19, [2, 2, 1, 5, 3]), new(56, [2, 2, 1, 5, 3]).requires_grad_()
            v5 = F.scaled_dot_product_attention(v2, v3, v4, is_causal=True, enable_gqa=True)
            read(v5, *gradients(13, v5, [v0, v4]))

        RUNS = [{}]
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
# PoCL 3.0 or 7.1 miscompiles these under a GPU's schedules, so Oclgrind checks those.
WITH_BARRIERS = {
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
FOUND |= WITH_BARRIERS


@pytest.mark.parametrize("name", FOUND)
def test_program_agrees_with_pytorch(device, name):
    counts = check(FOUND[name], device)
    assert counts.total() > 0 == counts["left open"]


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")
def test_programs_with_barriers_agree_under_oclgrind(tmp_path):
    code = """
        from differential.test_found import WITH_BARRIERS, check
        from lazygrad.runtime.backends import open_device
        print(open_device("opencl").description, {check(x, "opencl", True).total() > 0 for x in WITH_BARRIERS.values()})
    """
    log = tmp_path / "log"
    assert run_python(code, ["oclgrind", "--data-races", "--log", str(log)]) == "Oclgrind Simulator {True}"
    assert log.read_text() == ""
