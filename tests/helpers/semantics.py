"""Small programs that pin down eager semantics. Each takes the framework as `T`, and PyTorch's result is right."""

import numpy as np

INF, NAN = float("inf"), float("nan")


# float algebra


def case_zero_product_keeps_nan(T):
    """Multiplying by zero, self-subtraction and self-division give NaN where IEEE arithmetic does."""
    x = T.tensor([2.5, INF, -INF, NAN, 0.0])
    return x * 0, x * T.zeros(5) + 1, x - x, x / x, x == x


def case_zero_sign_through_arithmetic(T):
    """The sign of zero follows IEEE rules, seen here through the sign of its reciprocal."""
    z = T.tensor([0.0, -0.0])
    return 1 / z, 1 / (-z), 1 / (z + 0.0), 1 / (0.0 - z), 1 / (z * -3.0)


def case_extrema_propagate_nan(T):
    """Maximum and minimum propagate NaN from either operand and from any position in a reduction."""
    x = T.tensor([[NAN, 4.0, -2.0], [7.0, NAN, 1.0], [0.5, 9.0, NAN], [3.0, -8.0, 6.0]])
    one = T.ones(4, 3)
    return x.amax(1), x.amin(1), x.argmax(1), T.maximum(x, one), T.maximum(one, x), T.relu(x)


def case_scalar_constants_are_exact(T):
    """Python scalars keep full float32 precision and may be infinite or NaN."""
    a = np.random.default_rng(1).standard_normal(200).astype(np.float32)
    x = T.tensor(a)
    exact = [(x * c).tolist() == (a * np.float32(c)).tolist() for c in (2 / 7, 96**-0.5, 1 + 2**-23)]
    head = x[:6]
    return exact, head.masked_fill(head < 0, -INF) + 1, head.masked_fill(head > 0, NAN) * 2


# integers


def case_integer_division_signs(T):
    """Floor division and remainder round down, while trunc mode and fmod round toward zero."""
    a = T.tensor([13, -13, 13, -13, -12, 0, 287, -1])
    b = T.tensor([5, 5, -5, -5, 4, -9, 41, 8])
    return a // b, a % b, T.div(a, b, rounding_mode="trunc"), T.fmod(a, b), a // 4, a % 4


def case_uint8_wraps_between_ops(T):
    """Unsigned 8-bit arithmetic wraps after every step, while its sum widens."""
    x = T.tensor([0, 3, 130, 201, 255], dtype=T.uint8)
    return (x + x) // 2, (x - 4).float(), (x + 90) > x, x.sum()


def case_values_and_sizes_past_32_bits(T):
    """Integer ranges and element counts stay correct beyond 32 bits."""
    steps = T.arange(6) * 1_500_000_000
    wide = T.arange(66_000).unsqueeze(0).expand(66_000, 66_000)
    return steps, steps // 7, steps.sum(), wide.numel(), wide[-1, -3:] + 1, wide[65_990:, 65_999].sum()


# padding and views feeding reductions


def case_pad_then_reduce(T):
    """Padding holds its fill value regardless of the operations before or after it."""
    F = T.nn.functional
    x = T.tensor([[0.5, 2.0, 4.0], [1.0, 8.0, 0.25]])
    return (
        F.pad(x.exp(), (2, 1)).sum(1),
        F.pad(x, (2, 1)).exp().sum(1),
        F.pad(1 / x, (1, 1)).sum(1),
        F.pad(-x, (0, 1)).amax(1),
        F.pad(x, (0, 2), value=7.0)[:, -1],
    )


def case_reduce_over_permuted_view(T):
    """Statistics of a permuted view broadcast back onto the matching elements."""
    x = T.tensor(np.random.default_rng(2).standard_normal((3, 5, 4)).astype(np.float32))
    p = x.permute(2, 0, 1)
    centred = p - p.mean(1, keepdim=True)
    return centred, (centred * centred).sum(2), p.reshape(6, 10)[1::2].sum(0)


# casts


def case_narrowing_cast_rounds(T):
    """A cast to a narrower type rounds or overflows even when it is widened again at once."""
    x = T.tensor([1.0 + 2**-12, 2051.0, 0.3, -77.7, 70000.0])
    return (x.half().float() - x) * 4096, (x.to(T.bfloat16).float() - x) * 4096, x.int().float()


# in-place updates and aliasing


def case_result_ignores_later_update(T):
    """A result reflects its inputs at the time of the call, whatever order results are read in."""
    x = T.tensor([1.0, 2.0, 3.0])
    first = x * 10
    x += 5
    second = x.sum()
    x[1] = -4.0
    third = x + first
    x.zero_()
    return x.tolist(), third.tolist(), second.item(), first.tolist()


def case_update_from_rearranged_self(T):
    """An in-place update whose source was computed from the same tensor reads only old values."""
    a = np.arange(49 * 49, dtype=np.float32).reshape(49, 49)
    x, y = T.tensor(a), T.tensor(a)
    x.copy_(x.t() + 1)
    y.sub_(y.roll(1, 0))
    return x, y


def case_views_share_writes(T):
    """Writes pass between a base and all its views, also after the values have been read."""
    base = T.arange(12.0).reshape(3, 4)
    column, flat = base[:, 2], base.view(-1)
    before = flat.tolist()
    column.mul_(-1)
    base[1][0] += 50
    flat[-1] = 0.5
    return before, base, column, flat


def case_equal_results_are_separate(T):
    """Clones and repeated identical expressions have their own storage."""
    x = T.tensor([3.0, 1.0, 4.0])
    copy, same, a, b = x.clone(), x * 1, x + 2, x + 2
    p, q = T.zeros(3), T.zeros(3)
    copy.add_(10)
    same.neg_()
    a.mul_(3)
    p[0] = 9.0
    return x, copy, same, a, b, p, q


# host data


def case_source_array_changed_later(T):
    """Changing a source array affects neither a copy made from it nor results already requested."""
    a = np.arange(512, dtype=np.float32)
    copied = T.tensor(a)
    doubled = T.from_numpy(a) * 2
    a[:] = -1
    return copied, doubled


# random numbers


def case_random_draws_are_distinct(T):
    """Identical random calls give different values, and one draw has the same value in every use."""
    a, b = T.rand(128), T.rand(128)
    gap = (a - b).abs().sum()
    shifted = a + 0.0
    later, earlier = b.tolist(), a.tolist()
    return later != earlier, gap.item() > 1, shifted.tolist() == earlier, a.tolist() == earlier


def case_dropout_is_fresh_each_step(T):
    """Dropout draws a new mask on every step and uses that same mask in the backward pass."""
    masks, agree = set(), []
    for _ in range(6):
        x = T.ones(256, requires_grad=True)
        y = T.nn.functional.dropout(x, 0.5, training=True)
        y.sum().backward()
        agree.append(x.grad.tolist() == y.tolist())
        masks.add(tuple(y.tolist()))
    return len(masks) == 6, all(agree)


# gradients


def case_grad_of_tied_maximum(T):
    """Tied values share the gradient evenly in amax and in the elementwise maximum."""
    x = T.tensor([[6.0, 6.0, 1.0, 6.0], [2.0, 5.0, 5.0, 0.0]], requires_grad=True)
    (by_row,) = T.autograd.grad(x.amax(1).sum(), x)
    (paired,) = T.autograd.grad(T.maximum(x, T.full((2, 4), 5.0)).sum(), x)
    return by_row, paired


def case_grad_of_pooling_flat_window(T):
    """Max pooling sends each window's gradient to exactly one element when all are equal."""
    x = T.full((1, 1, 4, 6), 3.0, requires_grad=True)
    weights = T.arange(1.0, 7.0).reshape(1, 1, 2, 3)
    (T.nn.functional.max_pool2d(x, 2) * weights).sum().backward()
    windows = x.grad.reshape(2, 2, 3, 2)
    return windows.sum((1, 3)), (windows != 0).sum((1, 3))


def case_grad_at_zero_power_and_product(T):
    """Powers and products have finite gradients at zero where the derivative exists."""
    x = T.tensor([0.0, -1.5, 4.0], requires_grad=True)
    grads = [T.autograd.grad((x**p).sum(), x)[0] for p in (0, 1, 2, 3.0)]
    return grads, T.autograd.grad(x.prod(), x)[0]


def case_where_hides_unselected_values(T):
    """Selection hides non-finite values of the other branch, and a guarded input has a finite gradient."""
    x = T.tensor([-2.0, 0.0, 0.5, 8.0], requires_grad=True)
    ok = x > 0
    plain = T.where(ok, x.log(), T.zeros(4))
    guarded = T.where(ok, T.where(ok, x, T.ones(4)).log(), T.zeros(4))
    guarded.sum().backward()
    return plain.detach(), x.grad


def case_grad_of_repeated_indices(T):
    """An element selected several times, by positive or negative index, receives every contribution."""
    x = T.tensor([1.0, 2.0, 3.0, 4.0, 5.0], requires_grad=True)
    picked = x[T.tensor([4, 1, -1, 1, 1, -5])]
    (picked * T.tensor([1.0, 2.0, 4.0, 8.0, 16.0, 32.0])).sum().backward()
    return picked.detach(), x.grad


def case_grad_of_padding_row(T):
    """The padding row of an embedding is looked up normally but receives no gradient."""
    w = T.tensor(np.random.default_rng(3).standard_normal((6, 3)).astype(np.float32), requires_grad=True)
    out = T.nn.functional.embedding(T.tensor([[2, 5, 2], [0, 5, 2]]), w, padding_idx=2)
    (out * out).sum().backward()
    return out.detach(), w.grad


def case_grad_of_broadcast_operands(T):
    """Gradients of broadcast operands are summed back to each operand's own shape."""
    rng = np.random.default_rng(4)
    a, b, c = (
        T.tensor(rng.standard_normal(s).astype(np.float32), requires_grad=True) for s in ((3, 1, 4), (3, 1), (1,))
    )
    s = T.tensor(1.5, requires_grad=True)
    ((a * b + c) * s).sum().backward()
    return a.grad, b.grad, c.grad, s.grad


def case_grad_through_overwrite_twice(T):
    """Overwritten elements pass no gradient back, at first and at second order."""
    x = T.tensor([0.5, -1.0, 2.0, 3.0], requires_grad=True)
    y = x * 3
    y[1:3] = 1.0
    (first,) = T.autograd.grad((y * y * x).sum(), x, create_graph=True)
    (second,) = T.autograd.grad(first.sum(), x)
    return first.detach(), second


# accumulation and numerical stability


def case_half_precision_reductions(T):
    """Half-precision sums and means accumulate in a wider type and round once."""
    big = T.tensor(np.full(4096, 48.0, dtype=np.float16))
    ones = T.tensor(np.ones(3072, dtype=np.float32)).to(T.bfloat16)
    return big.mean().float(), ones.sum().float(), big.mean().dtype == T.float16


def case_variance_with_large_offset(T):
    """Variance and standard deviation stay accurate when the mean dwarfs the spread."""
    x = T.tensor([[-1.0, 0.5, 1.0, -0.5], [0.25, -0.75, 0.75, -0.25]]) + 8192
    return x.var(1), x.std(1), x.var(1, unbiased=False)


def case_saturated_activations(T):
    """Saturating activations and their gradients stay finite for large inputs."""
    x = T.tensor([-300.0, -95.0, 0.5, 95.0, 300.0], requires_grad=True)
    out = []
    for f in (T.sigmoid, T.tanh, T.nn.functional.softplus):
        y = f(x)
        out += [y.detach(), T.autograd.grad(y.sum(), x)[0]]
    return out


# empty and zero-dimensional tensors


def case_reductions_over_nothing(T):
    """Empty reductions give their identity, the mean is NaN, and the maximum is an error."""
    e = T.zeros(3, 0)
    try:
        e.max().tolist()
        refused = False
    except Exception as err:
        refused = isinstance(err, RuntimeError)
    return e.sum(1), e.prod(1), e.mean(1), (e > 0).all(1), list(e.sum(0).shape), refused


def case_zero_dim_type_promotion(T):
    """A zero-dimensional tensor widens a result only when it is of a higher kind."""
    half, small = T.tensor([1.0, 2.0], dtype=T.float16), T.tensor([1, 2], dtype=T.int32)
    f, i = T.tensor(2.5), T.tensor(3)
    return (
        (half * f).dtype == T.float16,
        (small + i).dtype == T.int32,
        (small * f).dtype == T.float32,
        (half * f.reshape(1)).dtype == T.float32,
        small * f,
        (f * i).dim(),
    )


# masking


def case_softmax_with_masked_entries(T):
    """Masked entries get zero weight, and a fully masked row is NaN without affecting other rows."""
    x = T.tensor([[1.0, 2.0, 3.0, 4.0], [0.0, 1.0, 0.0, 1.0], [900.0, 5.0, -900.0, -901.0]])
    hide = T.tensor([[False, True, False, True], [True] * 4, [True, True, False, False]])
    s = x.masked_fill(hide, -INF)
    return s.softmax(-1), s.log_softmax(-1), s.logsumexp(-1)


# errors


def case_index_out_of_range_raises(T):
    """An index past the end raises IndexError, whether it is a number or a tensor."""
    x = T.arange(5.0)
    out = []
    for index in (5, -6, T.tensor([1, 5])):
        try:
            x[index].tolist()
            out.append(False)
        except Exception as err:
            out.append(isinstance(err, IndexError))
    return out


# values that change between steps


def case_learning_rate_changes_each_step(T):
    """A Python scalar that changes on every step takes effect on that step."""
    w = T.tensor([4.0, -3.0, 1.0], requires_grad=True)
    opt = T.optim.SGD([w], lr=0.1, momentum=0.5)
    losses = []
    for step in range(120):
        opt.param_groups[0]["lr"] = 0.05 / (1 + step)
        opt.zero_grad()
        loss = (w * w).sum()
        loss.backward()
        opt.step()
        losses.append(loss.item())
    return w.detach(), losses[::12]


# large graphs


def case_long_chain_with_backward(T):
    """A chain of thousands of operations evaluates and differentiates."""
    x = T.tensor([1.0, -2.0, 0.5], requires_grad=True)
    y = x
    for i in range(2500):
        y = (i % 3) - y
    (y * y).sum().backward()
    return y.detach(), x.grad


def case_sum_of_many_inputs(T):
    """One expression may read from hundreds of separate tensors."""
    rows = np.random.default_rng(5).integers(-9, 10, (700, 8)).astype(np.float32)
    return sum(T.tensor(r) for r in rows)


def case_running_total_never_read(T):
    """A statistic updated on every step and read only at the end is still correct."""
    rng = np.random.default_rng(6)
    total, peak = T.zeros(()), T.zeros(16)
    for _ in range(600):
        batch = T.tensor(rng.integers(0, 200, (32, 16)).astype(np.float32))
        batch.sum().item()
        total += (batch > 100).float().sum()
        peak = T.maximum(peak, batch.sum(0))
    return total, peak


# neighbours of the cases above


def case_nan_survives_clamps_and_norms(T):
    """Clamping and reducing keep a NaN, and infinity minus itself is one."""
    x = T.tensor([NAN, -INF, 0.5, INF])
    return x.clamp(0, 1), x.clamp_min(0), (x + 1) - x, x.abs().max(), x.argmin(), x.isnan().sum()


def case_signed_integers_wrap(T):
    """Narrow signed integers wrap, also between two steps that would cancel."""
    x = T.tensor([127, -128, 100], dtype=T.int8)
    return (x + 1) > x, (x * 2) // 2, (-x).long(), x.abs().float()


def case_half_results_round_between_ops(T):
    """Each half-precision operation rounds, even where the next one could undo the damage."""
    x = T.tensor([2048.0, 60000.0], dtype=T.float16)
    return ((x + 1) - x).float(), ((x * 2) / 2).float()


def case_maximum_is_found_again(T):
    """A value has one set of bits, so its maximum is equal to one of its elements."""
    x = T.tensor(np.random.default_rng(7).standard_normal((40, 33)).astype(np.float32))
    y = (x * 1.1 + 0.3).tanh().sum(1)
    top = y.max()
    top.item()
    return (y == top).sum()


def case_loss_read_before_backward(T):
    """Reading a loss, and then changing what it was not computed from, leaves its gradient right."""
    w = T.tensor([[0.5, -1.0], [2.0, 0.25]], requires_grad=True)
    hidden = (w @ w).tanh()
    loss = (hidden + 1).sum()
    read = loss.item()
    loss.detach().zero_()
    loss.backward()
    return read, w.grad


def case_swap_through_a_temporary(T):
    """Two tensors that trade values in place both end up with the other's."""
    a, b = T.tensor([1.0, 2.0]), T.tensor([3.0, 4.0])
    kept = a.clone()
    a.copy_(b)
    b.copy_(kept)
    return a, b, kept


def case_returned_array_changed_later(T):
    """Changing an array that was read from a result does not reach that result's source."""
    x = T.tensor([1.0, 2.0])
    (x + 0).numpy()[:] = 9
    return x
