"""Real models on the simulated GPU, beside the CPU."""

import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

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


def _race(work: str, make: Any, model: Any, batch: Any) -> Race:
    sides = (make(model, batch, spec) for spec in ("sim", "cpu"))
    return Race(f"On sim: {work}", "the CPU", 0.33, *sides, list, repr, once=True, rounds=5)


def races() -> Iterator[Race]:
    import transformers as hf

    torch.manual_seed(0)
    images = {"pixel_values": torch.rand(4, 3, 224, 224), "labels": torch.tensor([0, 1, 1, 0])}
    vit = hf.ViTConfig(hidden_size=192, num_attention_heads=3, intermediate_size=768)
    resnet = hf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    yield _race("a step of ViT-Tiny", _stepper, hf.ViTForImageClassification(vit), images)
    yield _race("a step of ResNet-18", _stepper, hf.ResNetForImageClassification(resnet), images)
    try:
        gpt = hf.AutoModelForCausalLM.from_pretrained(GPT)
    except OSError:
        print(f"Skipping {GPT}, which could not be downloaded.", file=sys.stderr)
        return
    ids = torch.randint(1, 5000, (2, 64))
    text = {"input_ids": ids, "labels": ids}
    yield _race("a step of distilgpt2", _stepper, gpt, text)
    yield _race("20 tokens from distilgpt2", _generator, gpt, text)
