"""Real models on a simulated GPU, beside the CPU.

Run as a module under `mldevices sim`, it prints its rows for simulated CUDA as JSON.
"""

import copy
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks import harness
from benchmarks.harness import Race
from mldevices import as_device

GPT = "distilbert/distilgpt2"


def _stepper(model: Any, batch: Any, spec: str) -> Callable[[Any], Any]:
    model, batch = (copy.deepcopy(model).train(), batch) | as_device(spec)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)

    def step(_: Any) -> Any:
        torch.manual_seed(0)
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        optimizer.step()
        return round(loss.item(), 3)

    return step


def _generator(model: Any, batch: Any, spec: str) -> Callable[[Any], Any]:
    model, ids = (copy.deepcopy(model).eval(), batch["input_ids"][:1, :8]) | as_device(spec)
    options = {"max_new_tokens": 20, "pad_token_id": 0, "attention_mask": torch.ones_like(ids)}
    return lambda _: model.generate(ids, **options).tolist()


def _race(gpu: str, work: str, target: float, make: Any, model: Any, batch: Any) -> Race:
    sides = (make(model, batch, spec) for spec in (gpu, "cpu"))
    work = f"On simulated CUDA: {work}"
    return Race(work, "the CPU", target, *sides, list, repr, once=True, rounds=7)


def races(gpu: str = "sim") -> Iterator[Race]:
    """A test runs these on the `sim` device, for their results alone."""
    import transformers as hf

    torch.manual_seed(0)
    images = {"pixel_values": torch.rand(4, 3, 224, 224), "labels": torch.tensor([0, 1, 1, 0])}
    vit = hf.ViTConfig(hidden_size=192, num_attention_heads=3, intermediate_size=768)
    resnet = hf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    yield _race(
        gpu, "a step of ViT-Tiny", 0.71, _stepper, hf.ViTForImageClassification(vit), images
    )
    yield _race(
        gpu, "a step of ResNet-18", 0.91, _stepper, hf.ResNetForImageClassification(resnet), images
    )
    try:
        # With dropout the results would differ, as a GPU draws other numbers than the CPU.
        no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        gpt = hf.AutoModelForCausalLM.from_pretrained(GPT, **no_dropout)
    except OSError:
        print(f"Skipping {GPT}, which could not be downloaded.", file=sys.stderr)
        return
    ids = torch.randint(1, 5000, (2, 64))
    text = {"input_ids": ids, "labels": ids}
    yield _race(gpu, "a step of distilgpt2", 0.83, _stepper, gpt, text)
    yield _race(gpu, "20 tokens from distilgpt2", 0.63, _generator, gpt, text)


if __name__ == "__main__":
    for race in races("cuda"):
        print(json.dumps(harness.run(race)), flush=True)
