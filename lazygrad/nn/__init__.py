"""Modules, layers and parameters."""

# ruff: noqa: F401, F403
from lazygrad.nn import attention, functional, init, parallel, utils
from lazygrad.nn.modules import *
from lazygrad.nn.parameter import Buffer, Parameter, UninitializedBuffer, UninitializedParameter
