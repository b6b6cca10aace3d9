"""Keeps attention one operation through AOTAutograd.

PyTorch would turn it into one of four kernels' own operations, or with dropout on a CPU into products and a softmax
whose scores are saved. So Dynamo's graph gets `lazygrad::attention` instead, which has a gradient of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor

from lazygrad.core.gradients.history import UNWATCHED
from lazygrad.dynamo.lowerings import leaf, lowers
from lazygrad.dynamo.nodes import UnsupportedError, axis_order, stand_in_spec
from lazygrad.dynamo.region import run_alone
from lazygrad.ops.neural.attention import _attention
from lazygrad.tensors.tensor import Tensor

_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? key, float p, bool causal, float? scale, bool grouped"
_RESULTS = "Tensor output, Tensor peak, Tensor log_total"
_library = torch.library.Library("lazygrad", "DEF")
_library.define(f"attention({_OPERANDS}, int[] order) -> (Tensor, Tensor, Tensor)")
_library.define(f"attention_backward(Tensor gradient, {_RESULTS}, {_OPERANDS}) -> (Tensor, Tensor, Tensor)")
_forward, _backward = torch.ops.lazygrad.attention.default, torch.ops.lazygrad.attention_backward.default


def keep_attention_whole(module: fx.GraphModule) -> None:
    """Replace the calls of `scaled_dot_product_attention` in Dynamo's graph, and in its checkpointed parts."""
    for node in module.graph.nodes:
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            keep_attention_whole(module.get_submodule(node.args[0].target))
        elif node.target is torch.nn.functional.scaled_dot_product_attention and _has_plain_tensors(node):
            node.target = _attend
            node.update_kwarg("order", axis_order(node.meta["example_value"]))
    module.recompile()


def _has_plain_tensors(node: fx.Node) -> bool:
    """Whether all are supported, and none is of a subclass, inside a transform such as `vmap`, or a changing number."""
    values = [x.meta.get("example_value") for x in (node, *node.all_input_nodes)]
    if any(type(x) is not FakeTensor for x in values):
        return False
    try:
        return all(0 not in stand_in_spec(x).shape for x in values)
    except UnsupportedError:
        return False


def _attend(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    order: Sequence[int],
) -> Any:
    """`scaled_dot_product_attention`, whose result has its axes in memory in the given order."""
    if attn_mask is not None and attn_mask.requires_grad:
        plain = torch.nn.functional.scaled_dot_product_attention
        return plain(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    operands = [_autocast(x) for x in (query, key, value, attn_mask)]
    random_key = torch.randint(1 << 62, (), device=query.device) if dropout_p else None
    return _forward(*operands, random_key, dropout_p, is_causal, scale, enable_gqa, order)[0]


def _autocast(x: Any) -> Any:
    if x is None or not torch.is_autocast_enabled(x.device.type):
        return x
    is_narrowed = x.is_floating_point() and x.dtype is not torch.float64
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_narrowed else x


@torch.library.register_fake(_forward, lib=_library)
def _describe_forward(q: Any, k: Any, v: Any, *rest: Any) -> tuple[Any, Any, Any]:
    *_, grouped, order = rest
    batches = [(*x.shape[:-3], q.shape[-3]) if grouped else x.shape[:-2] for x in (q, k, v)]
    rows, wide = (*torch.broadcast_shapes(*batches), q.shape[-2]), torch.promote_types(q.dtype, torch.float32)
    output = torch.empty_permuted((*rows, v.shape[-1]), order, dtype=q.dtype, device=q.device)
    return output, q.new_empty(rows, dtype=wide), q.new_empty(rows, dtype=wide)


@torch.library.register_fake(_backward, lib=_library)
def _describe_backward(gradient: Any, output: Any, peak: Any, log_total: Any, *operands: Any) -> tuple[Any, ...]:
    return tuple(torch.empty_like(x) for x in operands[:3])


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.mark_non_differentiable(*output[1:])
    ctx.settings = inputs[5:-1]


def _differentiate(ctx: Any, gradient: Any, *unused: Any) -> tuple[Any, ...]:
    return *_backward(gradient, *ctx.saved_tensors, *ctx.settings), *[None] * 7


torch.library.register_autograd(_forward, _differentiate, setup_context=_save, lib=_library)
# PyTorch calls these itself where it wraps an operation, as a checkpoint does to repeat its random numbers.
_library.impl("attention", lambda *x: run_alone(_forward, x, _describe_forward), "CompositeExplicitAutograd")
_library.impl("attention_backward", lambda *x: run_alone(_backward, x, _describe_backward), "CompositeExplicitAutograd")


@lowers("lazygrad::attention")
def _lower_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    mask, key, p, causal, scale, grouped = rest[:6]
    return _attention(q, k, v, mask, scale, key, p or None, causal=causal, grouped=grouped)


@lowers("lazygrad::attention_backward")
def _lower_backward(gradient: Tensor, output: Tensor, peak: Tensor, log_total: Tensor, *operands: Any) -> Any:
    """The gradient of a new forward call, which never runs: its node is given the saved results to read instead."""
    node = _lower_forward(*map(leaf, operands[:3]), *operands[3:])[0]._result_of[0]
    for position, result in enumerate((output, peak, log_total), len(node.edges)):
        node.saved[position] = (result._value(), UNWATCHED, UNWATCHED.version)
    return [x.detach() for x in node.pull([gradient, None, None])[:3]]
