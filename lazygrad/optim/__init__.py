"""Optimizers and learning-rate schedulers."""

from lazygrad.optim import lr_scheduler, swa_utils
from lazygrad.optim.adadelta import Adadelta
from lazygrad.optim.adagrad import Adagrad
from lazygrad.optim.adam import Adam, AdamW
from lazygrad.optim.adam_variants import Adamax, NAdam, RAdam
from lazygrad.optim.lbfgs import LBFGS
from lazygrad.optim.optimizer import Optimizer
from lazygrad.optim.rmsprop import RMSprop
from lazygrad.optim.sgd import SGD

__all__ = [
    "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "LBFGS", "NAdam", "Optimizer", "RAdam", "RMSprop", "SGD",
    "lr_scheduler", "swa_utils",
]  # fmt: skip
