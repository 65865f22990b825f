"""`load(into=)` beside `from_pretrained`: from a folder to a model that can run."""

import ctypes
import gc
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
from benchmarks import harness
from benchmarks.harness import Race, Row, memory_row
from benchmarks.memory import peak_of

_PEER = "from_pretrained, .to"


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


def _save(folder: str) -> float:
    """Save a model of distilgpt2's size, and return that size in MiB."""
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6))
    model.save_pretrained(folder)
    return sum(p.nbytes for p in model.parameters()) / 2**20


def _with_memory_returned(folder: str) -> str:
    """Give free memory back to the system first, so that neither side reuses the other's pages."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return folder


@torch.no_grad()
def _answer(model: Any) -> float:
    return model.eval()(torch.tensor([[1, 2, 3]])).logits.sum().item()


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        size, data = _save(folder), partial(_with_memory_returned, folder)
        work, sides = f"{size:.0f} MiB into an empty GPT-2", (_ours, _from_pretrained)
        yield harness.run(Race(work, _PEER, 0.9, *sides, data, _answer, once=True, rounds=21))
        ours, theirs = (
            max(peak_of(partial(side, data())) for _ in range(5)) - size for side in sides
        )
        yield memory_row(work, _PEER, ours, theirs, ceiling=theirs + 64)
