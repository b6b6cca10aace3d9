"""Pruning gives PyTorch's masks, parameters and gradients."""

import importlib

from oracle import compare, noise, raised

import lazygrad


def layer(T, seed=0):
    linear = T.nn.Linear(6, 5)
    linear.load_state_dict({"weight": noise(T, "cpu", 5, 6, seed=seed), "bias": noise(T, "cpu", 5, seed=seed + 1)})
    return linear, importlib.import_module(f"{T.__name__}.nn.utils.prune")


def test_methods_in_turn_then_training_and_removal():
    def program(T, device):
        linear, prune = layer(T)
        prune.l1_unstructured(linear, "weight", 0.2)
        prune.ln_structured(linear, "weight", 1, 2, 0)
        prune.ln_structured(linear, "weight", 0.3, 1, -1, importance_scores=noise(T, device, 5, 6, seed=5))
        prune.l1_unstructured(linear, "weight", 3)
        prune.custom_from_mask(prune.identity(linear, "bias"), "bias", T.tensor([1, 0, 1, 1, 0]) > 0)
        optimizer = T.optim.SGD(linear.parameters(), 0.1)
        for _ in range(2):
            linear(noise(T, device, 2, 6)).square().sum().backward()
            optimizer.step()
        during = {name: x.clone() for name, x in linear.state_dict().items()}
        hooks, original = [len(hook) for hook in linear._forward_pre_hooks.values()], linear.weight_orig
        prune.remove(prune.remove(linear, "weight"), "bias")
        return during, hooks, dict(linear.state_dict()), linear.weight is original, prune.is_pruned(linear)

    compare(program)


def test_global_pruning_and_errors():
    def program(T, device):
        (a, prune), (b, _) = layer(T), layer(T, 3)
        for amount in (0.4, 5):
            prune.global_unstructured([(a, "weight"), (b, "weight"), (b, "bias")], prune.L1Unstructured, amount=amount)
        errors = [raised(lambda n=n: prune.l1_unstructured(a, "bias", n)) for n in (6, 1.5, -1, "1")]
        errors += [raised(lambda: prune.remove(a, "bias")), raised(lambda: prune.ln_structured(a, "bias", 1, 1, 0))]
        return a.weight, b.weight, b.bias, errors, sorted(a.state_dict())

    compare(program)


def test_random_methods_prune_their_amounts():
    linear, prune = layer(lazygrad)
    prune.random_structured(linear, "weight", 2, 1)
    assert sorted(linear.weight_mask.sum(0).tolist()) == [0, 0, 5, 5, 5, 5]
    assert prune.random_unstructured(linear, "weight", 0.5).weight_mask.sum().item() == 10
