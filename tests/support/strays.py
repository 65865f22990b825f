"""Run the samples of torch's `op_db` on "cuda", with each tensor in turn left on the host.

`python -m support.strays OUTPUT [oracle]` writes, for each case, its error or "". A case counts
only if it works with all its tensors on the CPU.
"""

import itertools
import json
import sys
import warnings
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_unflatten

SAMPLES = 12


def error_of(op, leaves, tree, on_gpu):
    def placed(i, x):
        if torch.is_tensor(x):
            return x.to("cuda" if i in on_gpu else "cpu", copy=True)
        return "cuda" if on_gpu and isinstance(x, str | torch.device) and str(x) == "cpu" else x

    first, args, kwargs = tree_unflatten(list(itertools.starmap(placed, enumerate(leaves))), tree)
    try:
        op(first, *args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}".partition("\n")[0][:200]
    return ""


def cases(op):
    dtypes = op.supported_dtypes("cuda") & op.supported_dtypes("cpu")
    usual = (torch.float32, torch.int64, torch.complex64, torch.bool)
    for dtype in [dtype for dtype in usual if dtype in dtypes][:1]:
        torch.manual_seed(0)
        samples = list(op.sample_inputs("cpu", dtype))
        for number, sample in list(enumerate(samples))[:: len(samples) // SAMPLES + 1]:
            leaves, tree = tree_flatten((sample.input, sample.args, sample.kwargs))
            tensors = [i for i, x in enumerate(leaves) if torch.is_tensor(x)]
            if len(tensors) < 2 or any(leaves[i].layout != torch.strided for i in tensors):
                continue
            for i in tensors:
                forms = {"0-d" if leaves[i].dim() == 0 else "whole": leaves[i]}
                if leaves[i].numel():
                    forms["0-d"] = leaves[i].flatten()[0]
                for form, x in forms.items():
                    changed = [*leaves[:i], x, *leaves[i + 1 :]]
                    if not error_of(op, changed, tree, ()):
                        name = (
                            f"{op.full_name} | sample {number}, tensor {tensors.index(i)}, {form}"
                        )
                        yield name, error_of(op, changed, tree, set(tensors) - {i})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    accepted = ()
    if "oracle" in sys.argv:
        from cuda_standin import oracle

        oracle.install()
        accepted = oracle.accepted
    errors = {name: error for op in op_db for name, error in cases(op)}
    Path(sys.argv[1]).write_text(json.dumps({"errors": errors, "accepted": sorted(accepted)}))
