"""How PyTorch reports each public call to `__torch_function__`, where it does not just pass on what was called."""

from __future__ import annotations

# Where the operations on tensors are implemented.
PACKAGES = ("lazygrad.core.", "lazygrad.ops.", "lazygrad.transforms.", "lazygrad.tensors.")


def _paths(module: str, names: str) -> frozenset[str]:
    return frozenset(f"{module}.{name}".lstrip(".") for name in names.split())


# These get no entry: they are not operations on tensors, or handlers hear only of the operations that they call.
IGNORED = (
    _paths("", "broadcast_shapes can_cast initial_seed is_tensor manual_seed seed")
    | _paths("", "get_default_device get_default_dtype set_default_device set_default_dtype set_printoptions")
    | _paths("Tensor", "__dict__ __init_subclass__ __iter__")
    | _paths("nn.functional", "upsample upsample_bilinear upsample_nearest")
)
# Neither these nor the calls inside them are reported.
HIDDEN = _paths("", "from_dlpack from_numpy frombuffer get_rng_state set_rng_state")
HIDDEN |= _paths("Tensor", "__new__ _make_subclass as_subclass realize set_")
# These take a tensor only as data or as a number, so its class's handler is not asked.
OPAQUE = _paths("", "arange as_tensor asarray full scalar_tensor tensor")
OPAQUE |= _paths("Tensor", "data.__set__ grad.__set__ new_tensor")
UNDERSCORED = _paths("Tensor", "_indices _make_subclass _nnz _values _version")  # private, but with an entry

_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul".split()  # noqa: SIM905
OPERATORS = frozenset(f"Tensor.__{side}{name}__" for name in _ARITHMETIC for side in ("", "r", "i"))
OPERATORS |= _paths("Tensor", "__eq__ __ne__ __lt__ __le__ __gt__ __ge__")

# These are reported as a method of `Tensor` that has another name.
AS_METHOD = {f"Tensor.__{name}__": name for name in "add sub mul matmul ne lt le gt ge abs neg".split()}  # noqa: SIM905
AS_METHOD |= {
    "Tensor.__truediv__": "div",
    "Tensor.__mod__": "remainder",
    "Tensor.__pos__": "positive",
    "Tensor.__radd__": "add",
    "Tensor.__rmul__": "mul",
    "Tensor.__rand__": "bitwise_and",
    "Tensor.__ror__": "bitwise_or",
    "Tensor.__rxor__": "bitwise_xor",
    "Tensor.__iadd__": "add_",
    "Tensor.__isub__": "sub_",
    "Tensor.__imul__": "mul_",
    "Tensor.__itruediv__": "div_",
    "Tensor.__ifloordiv__": "floor_divide_",
    "Tensor.__imod__": "remainder_",
    "nn.functional.sigmoid": "sigmoid",
    "nn.functional.tanh": "tanh",
}

# PyTorch writes these in C++, so handlers get their arguments as given, and `torch.f is F.f` where both exist.
BUILT_IN_FUNCTIONALS = _paths(
    "nn.functional",
    """
    adaptive_avg_pool1d avg_pool1d avg_pool2d avg_pool3d bilinear celu_ channel_shuffle conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d cosine_similarity elu_ gelu hardshrink hardtanh_ leaky_relu_
    linear logsigmoid one_hot pairwise_distance pdist pixel_shuffle pixel_unshuffle prelu relu_
    scaled_dot_product_attention selu_ softplus softshrink threshold_
    """,
)
_WRITTEN_IN_PYTHON = _paths("", "cdist norm split tensordot unique unique_consecutive autograd.backward autograd.grad")
_WRITTEN_IN_PYTHON |= _paths("Tensor", "backward norm split unique unique_consecutive")


def passes_keywords(path: str) -> bool:
    """Whether PyTorch writes the function in Python, and so passes on its optional arguments by keyword."""
    if path.startswith(("nn.functional.", "nn.init.")):
        return path not in BUILT_IN_FUNCTIONALS and path not in AS_METHOD
    return path in _WRITTEN_IN_PYTHON
