"""`load(into=)` beside `from_pretrained` and accelerate: from a folder to a model that can run."""

import ctypes
import gc
import itertools
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers as hf
from transformers.initialization import no_init_weights

import mldevices as md
from benchmarks.big import peak_of
from benchmarks.harness import Figure, figure

# By the number of layers, for distilgpt2's size and ten times it: how often each order is run.
_ROUNDS = {6: 2, 110: 1}
_MIB = 2**20


def _empty(folder: str) -> Any:
    """Build it as `from_pretrained` does, which draws no random weights, even on meta."""
    with accelerate.init_empty_weights(), no_init_weights():
        model = hf.GPT2LMHeadModel(hf.GPT2Config.from_pretrained(folder))
    model.tie_weights()
    return model


def _free_of(folder: str, model: Any) -> Any:
    """Copy the parameters that are still mapped from a file in `folder`."""
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if folder in line]
    spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
    for p in model.parameters():
        if any(low <= p.data_ptr() < high for low, high in spans):
            p.data = p.data.clone()
    return model


def _ours(folder: str) -> Any:
    return md.load(folder, md.cpu_device(), into=_empty(folder))


def _from_pretrained(folder: str) -> Any:
    return _free_of(folder, hf.GPT2LMHeadModel.from_pretrained(folder).to("cpu"))


def _accelerates(folder: str) -> Any:
    model = _empty(folder)
    accelerate.load_checkpoint_in_model(model, folder, device_map={"": "cpu"})
    return _free_of(folder, model)


_PEER = "from_pretrained, .to"
_SIDES = {"ours": _ours, _PEER: _from_pretrained, "accelerate": _accelerates}


def _save(folder: str, layers: int) -> tuple[int, float]:
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=layers))
    model.save_pretrained(folder)
    return sum(p.nbytes for p in model.parameters()), _answer(model)


@torch.no_grad()
def _answer(model: Any) -> float:
    return model.eval()(torch.tensor([[1, 2, 3]])).logits.sum().item()


def figures() -> Iterator[Figure]:
    hf.logging.disable_progress_bar()
    for layers, count in _ROUNDS.items():
        runs: dict[str, list[tuple[float, int]]] = {name: [] for name in _SIDES}
        with tempfile.TemporaryDirectory() as folder:
            size, answer = _save(folder, layers)
            for name, side in _SIDES.items():
                if _answer(side(folder)) != answer:
                    raise AssertionError(f"{name} gave another model")
            for order in list(itertools.permutations(_SIDES)) * count:
                for name in order:
                    gc.collect(), ctypes.CDLL(None).malloc_trim(0)
                    runs[name].append(peak_of(partial(_SIDES[name], folder)))
        what, ours = f"{size / _MIB:,.0f} MiB into an empty GPT-2", runs.pop("ours")
        extra = {
            k: (max(peak for _, peak in v) - size) / _MIB for k, v in {"": ours, **runs}.items()
        }
        for name, theirs in runs.items():
            ratio = statistics.median(a / b for (a, _), (b, _) in zip(ours, theirs))
            ceiling = 1 / 0.9 if name == _PEER else None
            yield figure(f"{what}: time against {name}", ratio, "x", ceiling)
        peers = "; ".join(f"{name}: {extra[name]:.0f} MiB" for name in runs)
        yield figure(f"{what}: extra memory ({peers})", extra[""], "MiB", extra[_PEER] + 64)
