"""Which dtypes CUDA's kernels take, by torch's `op_db`.

`mldevices sim -- python -m support.dtypes` writes the simulator's table, dtypes.json, anew. It has
the operators and dtypes for which CUDA and the CPU differ.
"""

import contextlib
import itertools
import json
import warnings
from collections import defaultdict

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

from mldevices.sim.torch import kernels, rules

SAMPLES = 3


def dtypes_of(info):
    return sorted(info.supported_dtypes("cpu") | info.supported_dtypes("cuda"), key=str)


def error_of(info, dtype, device, samples=SAMPLES, backward=False):
    """Return the first error among some of an operator's samples, or None."""
    try:
        # `sample_inputs` reads the stack and seeds each sample, which is slow.
        inputs = info.sample_inputs_func(info, device, dtype, backward)
        for sample in itertools.islice(inputs, samples):
            results = tree_leaves(info(sample.input, *sample.args, **sample.kwargs))
            for y in results if backward else ():
                if torch.is_tensor(y) and y.requires_grad:
                    y.backward(torch.ones_like(y), retain_graph=True)
    except Exception as error:
        return error
    return None


@contextlib.contextmanager
def watching():
    """Give the lists of the operators that run, and of those that only run in a wider dtype."""
    ran, widened, compute = [], [], kernels._compute

    def watched(call, op, args, kwargs):
        dtypes = [x.dtype for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        ran.extend((call.name, dtype) for dtype in dtypes[:1])
        try:
            return compute(call, op, args, kwargs)
        except RuntimeError:
            result = kernels._in_wider_types(op, args, kwargs)
            widened.extend((call.name, dtype) for dtype in dtypes[:1])
            return result

    kernels._compute = watched
    try:
        yield ran, widened
    finally:
        kernels._compute = compute


def derive():
    """An operator lacks a dtype if it is the first, in a call that CUDA refuses, that no call
    which CUDA accepts gives that dtype."""
    torch.manual_seed(0)
    rules.LACKING.clear(), rules.ONLY_ON_CUDA.clear()
    accepted, refused, only_on_cuda = set(), [], set()
    for info in op_db:
        on_cpu, on_cuda = info.supported_dtypes("cpu"), info.supported_dtypes("cuda")
        for dtype in dtypes_of(info):
            differs = dtype not in on_cpu & on_cuda
            backward = (
                differs and dtype in on_cuda and dtype in info.supported_backward_dtypes("cuda")
            )
            with watching() as (ran, widened):
                error_of(info, dtype, "cuda", 40 if differs else SAMPLES, backward)
            if dtype in on_cuda:
                accepted.update(ran)
                only_on_cuda.update(widened if differs else ())
            else:
                refused.append([pair for pair in ran if pair[1] == dtype])
    firsts = (next((pair for pair in ran if pair not in accepted), None) for ran in refused)
    return {"lacking": by_name(set(firsts) - {None}), "only_on_cuda": by_name(only_on_cuda)}


def by_name(pairs):
    found = defaultdict(list)
    for name, dtype in sorted((name, str(dtype).removeprefix("torch.")) for name, dtype in pairs):
        found[name].append(dtype)
    return {name: " ".join(dtypes) for name, dtypes in found.items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rules.DTYPES.write_text(json.dumps(derive(), indent=1) + "\n")
