"""The CTC loss and its gradient."""

import pytest
from conftest import EVERYWHERE
from oracle import compare, noise

slow = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")


@slow
@pytest.mark.parametrize("joined", [False, True])
def test_ctc_loss(joined):
    def program(T, device):
        scores = noise(T, device, 6, 4, 4).log_softmax(-1).requires_grad_()
        targets = T.tensor([1, 1, 2, 3, 2, 2, 2] if joined else [[1, 1, 2], [3, 9, 9], [9, 9, 9], [2, 2, 2]])
        lengths = [6, 3, 2, 4], T.tensor([3, 1, 0, 3])
        loss = T.nn.CTCLoss(zero_infinity=True)(scores, targets, T.tensor(lengths[0]), lengths[1])
        each = T.nn.functional.ctc_loss(scores, targets, lengths[0], lengths[1].tolist(), reduction="none")
        return loss, each, T.autograd.grad(loss, scores)

    compare(program)


@slow
def test_ctc_loss_of_large_scores_and_of_a_target_that_cannot_fit():
    def program(T, device):
        scores, rest = noise(T, device, 3, 2, 3, grad=True), (T.tensor([[1, 2], [1, 1]]), [3, 2], [2, 2])
        each = T.nn.functional.ctc_loss(scores, *rest, reduction="none")
        return each, T.autograd.grad(each.sum(), scores), T.nn.CTCLoss(zero_infinity=True)(scores + 100, *rest)

    compare(program)
