"""One script of steps, played on a plain loader and on a piped one."""

import copy
import random

import numpy as np
from hypothesis import strategies as st

import mldevices as md
from support import need, read

torch = need("torch")
STEPS = st.lists(
    st.sampled_from(["next"] * 5 + ["break", "epoch", "save", "resume", "draw"]), max_size=14
)


class Samples(torch.utils.data.Dataset):
    """Seven samples, of which one is bad. If `noisy`, they draw from the global generators."""

    def __init__(self, noisy, bad=4):
        self.noisy, self.bad = noisy, bad

    def __len__(self):
        return 7

    def __getitem__(self, i):
        if i == self.bad:
            raise KeyError(i)
        noise = torch.rand(()).item() + random.random() if self.noisy else 0
        return np.float32([i, noise])


def _method(owners, *names):
    found = (getattr(owner, name, None) for owner in owners for name in names)
    return next(filter(None, found), None)


def _values(batch):
    if isinstance(batch, dict):
        return {key: _values(value) for key, value in batch.items()}
    return read(batch).tolist()


def play(loader, steps, watch=lambda: None):
    """Return all that a loop can notice."""
    torch.manual_seed(0)
    random.seed(0)
    seen, batches, saved = [], None, None

    def take():
        nonlocal batches
        batches = iter(loader) if batches is None else batches
        try:
            seen.append(_values(next(batches)))
        except KeyError:
            seen.append("error")
        except StopIteration:
            seen.append("end")
            batches = None
        seen.append(watch())

    for step in steps:
        if step == "next":
            take()
        elif step == "break":
            batches = None
        elif step == "epoch":
            take()
            while batches is not None:
                take()
        elif step == "draw":
            seen.append((torch.rand(()).item(), random.random()))
        elif step == "save" and batches is not None:
            if save := _method([loader, batches], "state_dict", "get_state"):
                saved = copy.deepcopy(save())
            del save
        elif step == "resume" and saved is not None:
            if load := _method([loader], "load_state_dict"):
                batches = None
                load(copy.deepcopy(saved))
            else:
                batches = iter(loader)
                batches.set_state(copy.deepcopy(saved))
    return seen


def assert_agree(make, dev, prefetch, steps):
    """Only a loader that is not prefetched can share the global generators with its loop."""
    torch.manual_seed(1)
    expected = play(make(not prefetch), steps)
    torch.manual_seed(1)
    source = make(not prefetch)
    with md.DeviceIterator(dev, source, prefetch) if prefetch else source | dev as piped:
        assert play(piped, steps) == expected
