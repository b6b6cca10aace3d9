"""What layers and their utilities leave for a program to see: attributes, initial values and aliasing."""

import pytest
from oracle import compare

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")


def test_attributes():
    def program(T, device):
        nn, layer = T.nn, T.nn.TransformerEncoderLayer
        pools = [nn.AvgPool1d(2), nn.MaxUnpool1d(2), nn.MaxUnpool3d(2, 1)]
        layers = [layer(4, 2, 4, batch_first=True), layer(4, 2, 4), layer(4, 1, 4, batch_first=True)]
        return [
            [(pool.kernel_size, pool.stride, pool.padding) for pool in pools],
            [list(x._parameters) for x in (nn.LSTM(2, 3, bias=False), nn.GRUCell(2, 3, bias=False))],
            [nn.TransformerEncoder(x, 1).use_nested_tensor for x in layers],  # PyTorch trusts it in a pickled model
            type(nn.Transformer(4, 2, 1, 1, 4, custom_encoder=nn.Sequential()).encoder).__name__,
        ]

    compare(program)


def test_a_cell_follows_its_nonlinearity():
    def program(T, device):
        (cell := T.nn.RNNCell(1, 1, bias=False)).nonlinearity = "relu"
        T.nn.init.ones_(cell.weight_ih)
        return cell(T.full((1,), 3.0))

    compare(program)


def test_resetting_a_lazy_layer_leaves_it_waiting():
    def program(T, device):
        layers = [T.nn.LazyLinear(2), T.nn.LazyConv1d(2, 1), T.nn.LazyBatchNorm1d()]
        return [layer.reset_parameters() or layer.has_uninitialized_params() for layer in layers]

    compare(program)


def test_initialization_follows_a_subclass():
    def program(T, device):
        class Ones(T.nn.Transformer):
            def _reset_parameters(self):
                T.nn.init.ones_(self.encoder.layers[0].linear1.weight)

        class Scaled(T.nn.Embedding):
            def __init__(self, scale=2, **settings):
                super().__init__(**settings)
                self.scale = scale

        attention, linear = T.nn.MultiheadAttention(4, 2), T.nn.Linear(1, 1)
        attention.gate = T.nn.Parameter(T.ones(2))
        attention._reset_parameters()
        linear.weight = T.nn.Parameter(T.empty(1, 100))
        linear.reset_parameters()
        weight, table = Ones(4, 2, 1, 1, 4).encoder.layers[0].linear1.weight, Scaled.from_pretrained(T.eye(3))
        return weight, attention.gate, linear.weight.abs().max() < 0.11, table.scale, table.weight

    compare(program)


@pytest.mark.parametrize("batch_first", [True, False])
def test_unpadded_sequences_are_copies(batch_first):
    def program(T, device):
        padded = T.arange(6.0).view((2, 3) if batch_first else (3, 2))
        sequences = T.nn.utils.rnn.unpad_sequence(padded, T.tensor([3, 1]), batch_first)
        sequences[0].neg_()
        return sequences, padded

    compare(program)


def test_a_fused_bias_is_trained_only_if_the_layer_had_one():
    def program(T, device):
        layers, norm = [T.nn.Conv1d(1, 1, 1, bias=x).eval() for x in (True, False)], T.nn.BatchNorm1d(1).eval()
        return [T.nn.utils.fuse_conv_bn_eval(layer, norm).bias.requires_grad for layer in layers]

    compare(program)


def test_a_prefix_is_removed_from_the_versions_too():
    def program(T, device):
        state = T.nn.ModuleDict({"module": T.nn.Sequential(T.nn.BatchNorm1d(1))}).state_dict()
        T.nn.modules.utils.consume_prefix_in_state_dict_if_present(state, "module.")
        return list(state), dict(state._metadata)

    compare(program)
