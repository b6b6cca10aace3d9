"""Time two more cases of causal attention, forward and backward: attention.py DEVICE MODE[,MODE...]

The modes are those of run.py. Each framework draws its own dropout, so `differs` says nothing about that case.
"""

import functools
import sys

from run import main
from workloads import Work, rand, workload


def short_attention(T, dev, dtype, dropout):
    q, k, v, g = (rand(T, dev, 8, 12, 1024, 64, dtype=dtype, grad=n < 3) for n in range(4))
    attend = functools.partial(T.nn.functional.scaled_dot_product_attention, dropout_p=dropout, is_causal=True)
    return Work(attend, (q, k, v), grads=(g,))


@workload
def attention_dropout(T, dev):
    return short_attention(T, dev, T.bfloat16, 0.1)


@workload
def attention_fp32(T, dev):
    return short_attention(T, dev, T.float32, 0)


if __name__ == "__main__":
    main(*sys.argv[1:3], "attention_dropout", "attention_fp32")
