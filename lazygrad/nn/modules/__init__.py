"""The layers. `lazygrad.nn` exports them all."""

# ruff: noqa: F403
from lazygrad.nn.modules.activation import *
from lazygrad.nn.modules.adaptive import *
from lazygrad.nn.modules.attention import *
from lazygrad.nn.modules.batchnorm import *
from lazygrad.nn.modules.container import *
from lazygrad.nn.modules.conv import *
from lazygrad.nn.modules.data_parallel import *
from lazygrad.nn.modules.distance import *
from lazygrad.nn.modules.dropout import *
from lazygrad.nn.modules.embedding import *
from lazygrad.nn.modules.lazy import *
from lazygrad.nn.modules.linear import *
from lazygrad.nn.modules.loss import *
from lazygrad.nn.modules.module import *
from lazygrad.nn.modules.normalization import *
from lazygrad.nn.modules.padding import *
from lazygrad.nn.modules.pooling import *
from lazygrad.nn.modules.reshaping import *
from lazygrad.nn.modules.rnn import *
from lazygrad.nn.modules.rnn_cells import *
from lazygrad.nn.modules.sync_batchnorm import *
from lazygrad.nn.modules.transformer import *
from lazygrad.ops.exports import export_all as _export_all

_export_all(globals())
