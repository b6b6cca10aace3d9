"""Automatic mixed precision."""

from lazygrad.amp.autocast_mode import autocast, is_autocast_available
from lazygrad.amp.custom import custom_bwd, custom_fwd
from lazygrad.amp.grad_scaler import GradScaler

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd", "is_autocast_available"]
