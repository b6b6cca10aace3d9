"""The adaptive softmax, fractional pooling, lazy instance norms and the multi-label margin, beside PyTorch's."""

from exchanged_files import seeded
from oracle import compare, noise


def test_adaptive_softmax():
    def program(T, device):
        layer, x = seeded(T, T.nn.AdaptiveLogSoftmaxWithLoss(8, 9, [2, 5, 7], 2.0)), noise(T, device, 4, 8)
        result = layer(x, T.tensor([1, 4, 8, 2]))
        result.loss.backward()
        return result, layer.log_prob(x), layer.predict(x), {name: p.grad for name, p in layer.named_parameters()}

    compare(program)


def test_other_layers():
    def program(T, device):
        x, norm, steps = noise(T, device, 2, 3, 7, 6), T.nn.LazyInstanceNorm2d(), noise(T, device, 2, 3, 2).sigmoid()
        pooled = T.nn.FractionalMaxPool2d(2, output_ratio=0.6, return_indices=True, _random_samples=steps)(x)
        loss = T.nn.MultiLabelMarginLoss()(x[0, :2, 0, :3], T.tensor([[2, 0, -1], [1, -1, 0]]))
        return pooled, loss, norm(x), dict(norm.state_dict()), type(norm).__name__

    compare(program)
