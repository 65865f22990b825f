"""A channels_last network that is moved in mid-training follows the same loss curve."""

import torch
from torch import nn

from mldevices import Device, cpu_device, get_device, gpu_device


def train(dev: Device) -> list[float]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 6 * 6, 4))
    model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    batch = torch.randn(16, 3, 8, 8).to(memory_format=torch.channels_last), torch.randint(4, (16,))
    losses = []
    for step in range(12):
        if step == 6:
            model, optimizer, batch = (model, optimizer, batch) | dev
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    weight = model[0].weight
    assert get_device((model, optimizer)) == dev
    assert weight.is_contiguous(memory_format=torch.channels_last)
    assert optimizer.state[weight]["exp_avg"].stride() == weight.stride()
    return losses


def main(dev: Device) -> None:
    stayed, moved = train(cpu_device()), train(dev)
    torch.testing.assert_close(moved, stayed, atol=2e-3, rtol=2e-3)
    print(f"The loss fell from {moved[0]:.3f} to {moved[-1]:.3f}, with or without a move to {dev}.")


if __name__ == "__main__":
    main(gpu_device(library="torch"))
