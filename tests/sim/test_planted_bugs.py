"""A training script with one device bug at a time."""

import runpy
import traceback
from pathlib import Path

import pytest

import mldevices as md

SCRIPT = """\
import numpy as np, torch
from torch import nn
from mldevices import gpu_device
device = gpu_device()
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(9, 4), nn.GRU(4, 4, batch_first=True)
        self.heads = nn.ModuleList([nn.Linear(4, 1)])
        self.register_buffer("scale", torch.ones(4))
    def forward(self, ids, lengths):
        x = self.embed(ids)
        x = x * self.scale
        x = x + torch.randn(x.shape, generator=noise, device=x.device)
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
        _, state = self.gru(packed, x.new_zeros(1, 2, 4))
        return self.heads[0](state[0]).squeeze(1)
noise = torch.Generator(device.type)
model = Net().to(device)
optimizer = torch.optim.Adam(model.parameters())
names, total = torch.arange(9), torch.zeros((), device=device)
for step in range(2):
    ids, y = torch.randint(9, (2, 3)).to(device), torch.rand(2).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        out = model(ids, torch.tensor([3, 2]))
        loss = nn.functional.binary_cross_entropy_with_logits(out.float(), y)
    loss.backward()
    optimizer.step()
    total += loss.detach()
    both = torch.cat([y, torch.ones(1, device=device)])
    seen = names[ids.cpu()]
    pairs = ids.float() @ ids.float().T
    scores = y.cpu().numpy()
    mean = np.mean([y.cpu(), y.cpu()])
    picked = y.gather(0, torch.tensor([0], device=device))
    if step == 0:
        model.load_state_dict(model.state_dict())
"""
# What is replaced, by what, and a part of the line at which it must be caught.
BUGS = {
    "a batch left behind": ("(2, 3)).to(device)", "(2, 3))", "self.embed(ids)"),
    "labels left behind": ("rand(2).to(device)", "rand(2)", "loss = "),
    "a model left behind": ("Net().to(device)", "Net()", "self.embed(ids)"),
    "a plain attribute": ('register_buffer("scale", ', "scale = (", "* self.scale"),
    "layers in a plain list": ("nn.ModuleList(", "list(", "self.heads[0]"),
    "a factory with no device": ("x.new_zeros(", "torch.zeros(", "self.gru(packed"),
    "a host generator": ("Generator(device.type)", "Generator()", "generator=noise"),
    "lengths on the device": ("tensor([3, 2])", "tensor([3, 2]).to(device)", "packed = "),
    "a total on the host": ("zeros((), device=device)", "zeros(())", "total += "),
    "joining across devices": ("ones(1, device=device)", "ones(1)", "both = "),
    "a host table": ("names[ids.cpu()]", "names[ids]", "seen = "),
    "an integer product": ("ids.float() @ ids.float().T", "ids @ ids.T", "pairs = "),
    "numpy()": ("y.cpu().numpy()", "y.numpy()", "scores = "),
    "a NumPy function": ("[y.cpu(), y.cpu()]", "[y, y]", "mean = "),
    "a host index to gather": ("tensor([0], device=device)", "tensor([0])", "picked = "),
    "unsafe to autocast": ("_with_logits(out.float(),", "(out.float().sigmoid(),", "loss = "),
}


def run(script, spec):
    """On simulated CUDA, the script is as users write it, and knows nothing of mldevices."""
    if spec.startswith("cuda"):
        script = script.replace("from mldevices import gpu_device", "")
        script = script.replace("gpu_device()", 'torch.device("cuda")')
    Path("train.py").write_text(script)
    with md.use_device(spec):
        return runpy.run_path("train.py")


def test_the_script_without_bugs_passes(sim):
    assert run(SCRIPT, str(sim))["total"].device == sim


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_passes_on_the_cpu_and_is_caught_at_its_line(bug, sim):
    old, new, where = BUGS[bug]
    assert SCRIPT.count(old) == 1
    script = SCRIPT.replace(old, new)
    run(script, "cpu")
    # On CUDA, the check for autocast is torch's own, and so is the last frame.
    is_torchs = sim.type == "cuda" and bug == "unsafe to autocast"
    with pytest.raises((RuntimeError, TypeError), match=bug if is_torchs else str(sim)) as caught:
        run(script, str(sim))
    frames = traceback.extract_tb(caught.value.__traceback__)
    if is_torchs:
        frames = [frame for frame in frames if frame.filename == "train.py"]
    assert frames[-1].filename == "train.py"
    assert where in script.splitlines()[frames[-1].lineno - 1]
    assert is_torchs or "cpu" in str(caught.value).lower()
