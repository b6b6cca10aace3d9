"""Twenty steps from the same weights and data follow PyTorch's losses."""

import numpy as np
from oracle import compare, noise
from weights import seeded


def labels(T, device, count, *shape, seed=0):
    return T.tensor(np.random.default_rng(seed).integers(0, count, shape), device=device)


def train(T, model, optimizer, batch, clip=None):
    schedule, losses = T.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20), []
    for step in range(20):
        x, y = batch(step % 3)
        optimizer.zero_grad()
        loss = T.nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())
        loss.backward()
        if clip:
            T.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    losses = [loss.item() for loss in losses]
    assert losses[-2] < losses[0]
    return losses


def images(T, device, *shape):
    return lambda seed: (noise(T, device, 8, *shape, seed=seed), labels(T, device, 5, 8, seed=seed))


def tokens(T, device):
    return lambda seed: (labels(T, device, 11, 3, 6, seed=seed), labels(T, device, 11, 3, 6, seed=seed + 9))


def follows(program, device="cpu"):
    compare(program, device, rtol=0, atol=1e-3)


def test_mlp(device):
    def program(T, device):
        model = seeded(T, T.nn.Sequential(T.nn.Linear(12, 16), T.nn.ReLU(), T.nn.Linear(16, 5)), device)
        return train(T, model, T.optim.AdamW(model.parameters(), 0.01), images(T, device, 12), clip=1.0)

    follows(program, device)


def test_cnn(device):
    def program(T, device):
        nn = T.nn
        layers = (nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 5))
        model = seeded(T, nn.Sequential(*layers), device)
        return train(T, model, T.optim.SGD(model.parameters(), 0.02, 0.9), images(T, device, 2, 6, 6))

    follows(program, device)


def test_resnet():
    def program(T, device):
        nn = T.nn

        def conv(inputs, outputs, size, stride):
            return nn.Sequential(
                nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
            )

        class Block(nn.Module):
            def __init__(self, inputs, outputs, stride):
                super().__init__()
                self.body = nn.Sequential(conv(inputs, outputs, 3, stride), nn.ReLU(True), conv(outputs, outputs, 3, 1))
                self.skip = conv(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

            def forward(self, x):
                y = self.body(x)
                y += self.skip(x)
                return y.relu_()

        head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))
        model = seeded(T, nn.Sequential(conv(3, 4, 3, 1), nn.ReLU(), Block(4, 4, 1), Block(4, 8, 2), *head))
        losses = train(
            T, model, T.optim.SGD(model.parameters(), 0.02, 0.9, weight_decay=1e-3), images(T, device, 3, 8, 8)
        )
        return losses, dict(model.named_buffers())

    follows(program)


def test_gpt():
    def program(T, device):
        nn = T.nn

        class GPT(nn.Module):
            def __init__(self):
                super().__init__()
                self.tokens, self.places, self.head = (
                    nn.Embedding(11, 16),
                    nn.Embedding(6, 16),
                    nn.Linear(16, 11, False),
                )
                self.head.weight = self.tokens.weight
                layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True, norm_first=True)
                self.blocks = nn.TransformerEncoder(layer, 2, nn.LayerNorm(16), enable_nested_tensor=False)
                self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(6))

            def forward(self, x):
                return self.head(self.blocks(self.tokens(x) + self.places.weight, self.mask, is_causal=True))

        model = seeded(T, GPT())
        groups = [
            {"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": (n - 1) / 10} for n in (1, 2)
        ]
        return train(T, model, T.optim.AdamW(groups, 3e-3, (0.9, 0.95)), tokens(T, device), clip=1.0)

    follows(program)


def test_lstm():
    def program(T, device):
        class Tagger(T.nn.Module):
            def __init__(self):
                super().__init__()
                self.tokens, self.head = T.nn.Embedding(11, 8), T.nn.Linear(12, 11)
                self.lstm = T.nn.LSTM(8, 12, 2, batch_first=True)

            def forward(self, x):
                return self.head(self.lstm(self.tokens(x))[0])

        model = seeded(T, Tagger())
        return train(T, model, T.optim.Adam(model.parameters(), 0.01), tokens(T, device))

    follows(program)
