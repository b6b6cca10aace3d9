"""Automatic mixed precision."""

from lazygrad.amp.autocast_mode import autocast, is_autocast_available
from lazygrad.amp.grad_scaler import GradScaler

__all__ = ["GradScaler", "autocast", "is_autocast_available"]
