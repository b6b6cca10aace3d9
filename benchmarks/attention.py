"""Time more cases of attention, forward and backward: attention.py DEVICE MODE[,MODE...]

The modes are those of run.py. Each framework draws its own dropout, so `differs` says nothing about that case.
"""

import functools
import sys

from run import main
from workloads import Work, rand, workload


def attention(T, dev, batch, length, dtype, *learned, **options):
    q, k, v, g = (rand(T, dev, batch, 12, length, 64, dtype=dtype, grad=n < 3) for n in range(4))
    return Work(
        functools.partial(T.nn.functional.scaled_dot_product_attention, **options), (q, k, v, *learned), grads=(g,)
    )


@workload
def attention_unmasked(T, dev):
    return attention(T, dev, 32, 512, T.bfloat16)


@workload
def attention_padded(T, dev):
    lengths = T.linspace(256, 512, 32, device=dev)
    mask = T.tensor((T.arange(512, device=dev) < lengths[:, None]).tolist(), device=dev)
    return attention(T, dev, 32, 512, T.bfloat16, attn_mask=mask[:, None, None])


@workload
def attention_learned_bias(T, dev):
    return attention(T, dev, 32, 512, T.bfloat16, rand(T, dev, 1, 12, 512, 512, dtype=T.bfloat16, grad=True))


@workload
def attention_dropout(T, dev):
    return attention(T, dev, 8, 1024, T.bfloat16, dropout_p=0.1, is_causal=True)


@workload
def attention_fp32(T, dev):
    return attention(T, dev, 8, 1024, T.float32, is_causal=True)


if __name__ == "__main__":
    main(*sys.argv[1:3], *(f"attention_{x}" for x in ("unmasked", "padded", "learned_bias", "dropout", "fp32")))
