"""Trainers that look for CUDA themselves, under `mldevices sim`, with no edit."""

import sys
from pathlib import Path

import pytest
from support import need, succeed

MODEL = """
import torch, transformers as hf
torch.manual_seed(0)
model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=8))
data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 64
seen, losses = set(), []
model.lm_head.register_forward_hook(lambda _, __, y: seen.add(f"{y.device} {y.dtype}"))
model.register_forward_hook(lambda _, __, out: losses.append(out.loss.item()))
"""
TRAINERS = {
    "transformers": """
arguments = hf.TrainingArguments("out", bf16=True, learning_rate=0.02, report_to=[], save_steps=8)
hf.Trainer(model, arguments, train_dataset=data).train()
""",
    "lightning": """
import lightning
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model
    def training_step(self, batch):
        return self.model(**batch).loss
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.02)
trainer = lightning.Trainer(precision="16-mixed", max_epochs=1, logger=False)
trainer.fit(Module(), torch.utils.data.DataLoader(data, 2))
""",
    "accelerate": """
import accelerate
accelerator = accelerate.Accelerator(mixed_precision="fp16")
parts = model, torch.optim.AdamW(model.parameters(), 0.02), torch.utils.data.DataLoader(data, 2)
model, optimizer, loader = accelerator.prepare(*parts)
for batch in loader:
    optimizer.zero_grad(), accelerator.backward(model(**batch).loss), optimizer.step()
accelerator.save_state("state"), accelerator.load_state("state")
""",
}


@pytest.mark.parametrize(
    ("package", "gpus", "expected"),
    [
        ("transformers", 1, ["cuda:0 torch.bfloat16"]),
        # Trainer doesn't give accelerate a DataParallel to prepare, so that has no autocast.
        ("transformers", 2, ["cuda:0 torch.float32", "cuda:1 torch.float32"]),
        ("lightning", 1, ["cuda:0 torch.float16"]),
        ("accelerate", 1, ["cuda:0 torch.float16"]),
    ],
)
def test_it_trains_on_cuda(package, gpus, expected):
    need(package)
    check = "assert losses[-1] < losses[0] / 1.5, losses\nprint(sorted(seen))"
    Path("train.py").write_text(MODEL + TRAINERS[package] + check)
    command = [sys.executable, "-m", "mldevices", "sim", "--gpus", gpus, "--"]
    assert succeed(*command, sys.executable, "train.py").endswith(f"{expected}\n")
