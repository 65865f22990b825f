"""`python attention.py` prints which fused kernels torch would use, for many kinds of call."""

import itertools
import json

import torch
from torch.backends import cuda

CHOICES = {
    "dtype": (torch.float16, torch.bfloat16, torch.float32, torch.float64),
    "width": (4, 8, 12, 136, 264),
    "value_width": (None, 16),
    "keys": (1, 4, 6),
    "key_heads": (4, 2),
    "extra": ("", "mask", "causal", "groups", "strided", "3-d"),
}


def answers(dtype, width, value_width, keys, key_heads, extra):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype, device="cuda")

    q, k = empty(2, 4, 4, width), empty(2, key_heads, keys, width)
    v = empty(2, key_heads, keys, value_width or width)
    q = empty(2, 4, width, 4).mT if extra == "strided" else q
    tensors = [x[0] for x in (q, k, v)] if extra == "3-d" else (q, k, v)
    mask = empty(4, keys) if extra == "mask" else None
    given = cuda.SDPAParams(*tensors, mask, 0.0, extra == "causal", extra == "groups")
    kernels = cuda.can_use_flash_attention, cuda.can_use_efficient_attention
    return [can_use(given) for can_use in kernels]


if __name__ == "__main__":
    print(json.dumps({str(case): answers(*case) for case in itertools.product(*CHOICES.values())}))
