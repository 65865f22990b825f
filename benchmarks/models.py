"""Whole models beside `Module.to`. All but MiniLM are small, so that our overhead is what shows."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator

import torch
import transformers as hf
from torch import nn

from benchmarks import harness
from benchmarks.harness import Race, Row
from benchmarks.workloads import digest
from mldevices import cpu_device

CPU = torch.device("cpu")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def _weights(model: nn.Module) -> object:
    return digest(model.state_dict())


def _already_there(name: str, model: nn.Module) -> Race:
    dev, twin = cpu_device(), copy.deepcopy(model)
    sides = (lambda _: model | dev), (lambda _: twin.to(CPU))
    return Race(f"{name}, already there", "Module.to", 1, *sides, list, _weights)


def _cast_and_back(name: str, model: nn.Module, target: float) -> Race:
    half, single = cpu_device(dtype="float16"), cpu_device(dtype="float32")
    twin = copy.deepcopy(model)
    sides = (lambda _: model | half | single), (lambda _: twin.to(torch.float16).to(torch.float32))
    return Race(f"{name}, cast and back", "Module.to", target, *sides, list, _weights)


def rows() -> Iterator[Row]:
    config = hf.GPT2Config(n_layer=12, n_embd=32, n_head=4, n_positions=64, vocab_size=256)
    layer = nn.TransformerEncoderLayer(32, 4, 128, batch_first=True)
    small = {
        "A small GPT-2": hf.GPT2LMHeadModel(config),
        "nn.TransformerEncoder": nn.TransformerEncoder(layer, 12),
        "nn.LSTM": nn.LSTM(32, 32, num_layers=4),
    }
    for name, model in small.items():
        yield harness.run(_already_there(name, model))
    for name, model in small.items():
        yield harness.run(_cast_and_back(name, model, 0.5))
    try:
        minilm = hf.AutoModel.from_pretrained(MINILM)
    except OSError:
        print(f"Skipping {MINILM}, which could not be downloaded.", file=sys.stderr)
        return
    yield harness.run(_cast_and_back("MiniLM", minilm, 0.9))
