"""The release of PyTorch that lazygrad follows, as programs ask for it."""

from lazygrad.utils.version import TorchVersion as TorchVersion

VERSION = TorchVersion("2.13.0+lazygrad")
