"""`torch.save` and `torch.load` are lazygrad's own."""

from lazygrad.serialization import load as load
from lazygrad.serialization import save as save
