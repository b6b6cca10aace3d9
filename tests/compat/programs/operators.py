"""`library.custom_op` and its family."""

import numpy as np
import torch
from cases import case, error_of
from torch import Tensor, library


def leaf():
    return torch.tensor([1.0, 2.0], requires_grad=True)


@case
def no_gradient_without_a_formula():
    weight = leaf()

    @library.custom_op("cases::plain", mutates_args=())
    def plain(x: Tensor) -> Tensor:
        return x * weight if not torch.is_grad_enabled() or not x.requires_grad else x * 0

    y = plain(leaf())
    return y, y.requires_grad, error_of(y.sum().backward), plain(torch.ones(2)).requires_grad


@case
def formula_with_lists_and_keywords():
    seen = []

    @library.custom_op("cases::mix", mutates_args=())
    def mix(items: list[Tensor], sizes: list[int], factor: float = 2, *, shift: int = 1) -> tuple[Tensor, Tensor]:
        seen.append(repr(factor))
        return items[0] * factor + shift, items[0] * items[1] * sizes[0]

    def setup_context(ctx, inputs, keyword_only_inputs, output):
        seen.append([len(inputs), len(output), keyword_only_inputs])
        ctx.save_for_backward(*inputs[0])

    def backward(ctx, first, second):
        seen.append(ctx.needs_input_grad[0])
        return [first * 10 + second * ctx.saved_tensors[1], None], None, None

    library.register_autograd("cases::mix", backward, setup_context=setup_context)
    x = leaf()
    results = torch.ops.cases.mix([x, torch.ones(2) * 3], [1, 2], 3, shift=5)
    sum(results).sum().backward()
    with torch.no_grad():
        mix([x, x], [1], 1.0)
    return results, x.grad, seen


@case
def formula_for_a_list_of_results():
    @library.custom_op("cases::pair", mutates_args=())
    def pair(x: Tensor) -> list[Tensor]:
        return [x + 1, x + 2]

    pair.register_autograd(lambda ctx, gradients: gradients[0] + 5 * gradients[1])
    x = leaf()
    return torch.autograd.grad(pair(x)[1].sum(), x), type(pair(x)).__name__


@case
def changes_its_argument():
    @library.custom_op("cases::negate", mutates_args={"x"}, device_types="cpu")
    def negate(x: Tensor) -> None:
        array = x.detach().numpy()
        np.negative(array, out=array)

    x, weight = torch.ones(2), leaf()
    y = x * weight
    return negate(x), x, error_of(y.sum().backward), error_of(negate.register_autograd, lambda ctx, g: g)


@case
def kernel_for_each_device():
    @library.custom_op("cases::choose", mutates_args=())
    def choose(x: Tensor) -> Tensor:
        return x + 1

    @library.custom_op("cases::elsewhere", mutates_args=(), device_types="cuda")
    def elsewhere(x: Tensor) -> Tensor:
        return x + 1

    x, meta = torch.zeros(1), torch.zeros(1, device="meta")
    refused = error_of(elsewhere, x), error_of(choose, meta)
    choose.register_kernel("cpu")(lambda x: x + 2)
    library.register_kernel("cases::elsewhere", "cpu", lambda x: x + 3)
    library.register_fake("cases::choose", lambda x: x.new_empty(7))
    with choose.set_kernel_enabled("cpu", False):
        default = choose(x)
    return refused, choose(x), default, elsewhere(x), choose(meta).shape


@case
def bad_definitions_and_calls():
    def same(x: Tensor) -> Tensor:
        return x[:]

    operator = library.custom_op("cases::same", same, mutates_args=())
    unknown = error_of(library.custom_op, "cases::unknown", same, mutates_args=["y"])
    return error_of(operator, torch.ones(1)), error_of(operator), unknown


@case
def autocast_subclasses_and_traces():
    @library.custom_op("cases::magnitude", mutates_args=())
    def magnitude(x: Tensor) -> Tensor:
        return x.clone() if x.sum() > 0 else -x

    class Marked(Tensor):
        pass

    library.register_autocast("cases::magnitude", "cpu", torch.bfloat16)
    x = torch.ones(1)
    with torch.autocast("cpu"):
        inside = magnitude(x).dtype
    traced = torch.jit.trace(lambda x: magnitude(x), x)
    return str(inside), str(magnitude(x).dtype), type(magnitude(x.as_subclass(Marked))).__name__, traced(-x)


@case
def under_vmap():
    @library.custom_op("cases::total", mutates_args=())
    def total(x: Tensor, sizes: list[int]) -> Tensor:
        return torch.tensor(x.numpy().sum() * sizes[0])

    x = torch.arange(6.0).view(2, 3)
    looped = torch.vmap(lambda x: total(x, [2]), 1)(x)
    library.register_vmap("cases::total", lambda info, dims, x, sizes: (x.sum(1 - dims[0]) + info.batch_size, 0))
    return looped, torch.vmap(lambda x: total(x, [2]), 1)(x)
