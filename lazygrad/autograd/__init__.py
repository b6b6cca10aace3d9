"""Differentiation, as programs ask for it."""

from lazygrad.autograd import forward_ad, graph, profiler
from lazygrad.autograd.anomaly import detect_anomaly, set_detect_anomaly
from lazygrad.autograd.checking import gradcheck
from lazygrad.autograd.function import Function
from lazygrad.autograd.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled
from lazygrad.autograd.gradient import Variable, grad
from lazygrad.ops.backward import backward
from lazygrad.profiler.events import DeviceType

__all__ = [
    "DeviceType",
    "Function",
    "Variable",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "forward_ad",
    "grad",
    "gradcheck",
    "graph",
    "inference_mode",
    "no_grad",
    "profiler",
    "set_detect_anomaly",
    "set_grad_enabled",
]
