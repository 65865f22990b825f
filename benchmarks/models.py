"""Real objects: a small GPT-2, where our overhead is what shows, MiniLM, and two real files."""

import copy
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import optree
import torch
from huggingface_hub import hf_hub_download
from pyopencl.array import to_device
from safetensors.torch import load_file

from benchmarks.harness import Race
from benchmarks.peers import CPU, devices, named, to_cpu, to_half
from benchmarks.simulated import GPT
from benchmarks.workloads import digest, each
from mldevices import as_device, cpu_device, get_device, like, load

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def _races(name: str, model: Any, cast_targets: tuple[float | None, ...]) -> Iterator[Race]:
    dev, half, single = (cpu_device(dtype=dtype) for dtype in (None, "float16", "float32"))
    state, twin = copy.deepcopy(model).state_dict(), copy.deepcopy(model)
    race = partial(Race, data=lambda: state, digest=digest)
    stay, cast = partial(optree.tree_map, to_cpu), partial(optree.tree_map, to_half)
    work = f"{name}'s state dict"
    yield race(f"{work}, already there", "optree", 1.5, lambda x: x | dev, stay)
    yield race(f"{work}, get_device", "optree", 1, get_device, devices, digest=named)
    yield race(f"{work}, cast", "optree", cast_targets[0], lambda x: x | half, cast)
    asking = half.with_options(skip=lambda path, leaf: "rope" in path)
    yield race(f"{work}, cast with skip=", "ours without", None, asking, half)
    race = partial(Race, data=list, digest=lambda module: digest(module.state_dict()))
    yield race(
        f"{name}, already there",
        "Module.to",
        1.5,
        lambda _: model | dev,
        lambda _: twin.to(CPU),
    )
    yield race(
        f"{name}, cast and back",
        "Module.to",
        cast_targets[1],
        lambda _: model | half | single,
        lambda _: twin.to(torch.float16).to(torch.float32),
    )


def _loading(name: str, path: str) -> Race:
    half = cpu_device(dtype="bfloat16", library="torch")

    def theirs(path: str) -> Any:
        return {
            key: x.to(torch.bfloat16 if x.is_floating_point() else x.dtype, copy=True)
            for key, x in load_file(path).items()
        }

    def exactly(state: Any) -> Any:
        return {k: (x.dtype, digest(x.float())) for k, x in state.items()}  # NumPy lacks bfloat16.

    work, ours = f"{name} from safetensors, as bfloat16", partial(load, dev=half)
    return Race(work, "load_file, .to", 0.9, ours, theirs, lambda: path, exactly, once=True)


def races() -> Iterator[Race]:
    import transformers as hf

    signal, window = torch.ones(256), np.hanning(256)
    yield Race(
        "A window, to like(signal)",
        "torch.as_tensor",
        None,
        lambda x: x | like(signal),
        lambda x: torch.as_tensor(x, dtype=signal.dtype, device=signal.device),
        lambda: window,
        digest,
    )
    config = hf.GPT2Config(n_layer=12, n_embd=32, n_head=4, n_positions=64, vocab_size=256)
    yield from _races("MODEL", hf.GPT2LMHeadModel(config), (None, None))
    for name, repository in (("MiniLM", MINILM), ("distilgpt2", GPT)):
        try:
            path = hf_hub_download(repository, "model.safetensors")
        except OSError:
            print(f"Skipping {repository}'s file, which could not be downloaded.", file=sys.stderr)
            continue
        yield _loading(name, path)
    try:
        model = hf.AutoModel.from_pretrained(MINILM)
    except OSError:
        print(f"Skipping {MINILM}, which could not be downloaded.", file=sys.stderr)
        return
    yield from _races("MiniLM", model, (0.9, 0.66))
    dev = as_device("opencl", library="pyopencl")
    queue = dev.native()
    yield Race(
        "MiniLM's state dict to OpenCL",
        "to_device",
        None,
        lambda x: x | dev,
        lambda x: each(lambda tensor: to_device(queue, tensor.numpy()), x),
        model.state_dict,
        digest,
        once=True,
        rounds=21,
    )
