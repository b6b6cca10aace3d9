"""The functions on nested containers, where PyTorch keeps them."""

# ruff: noqa: F401, F403
from lazygrad.trees import *
from lazygrad.trees import (
    _dict_flatten,
    _dict_flatten_with_keys,
    _dict_unflatten,
    _get_node_type,
    _register_pytree_node,
)
