"""Fit a planar normalizing flow to a curved density, with everything on the device in float32."""

import torch
from torch import Tensor, nn

from mldevices import Device, default_device_rng, get_device, gpu_device


class Planar(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.u, self.w = (nn.Parameter(0.3 * torch.randn(2).double()) for _ in range(2))
        self.b = nn.Parameter(torch.zeros(()).double())

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the new points, and the log of the Jacobian's determinant."""
        wu = self.w @ self.u
        # This keeps w.u above -1, where the map can be inverted.
        u = self.u + (nn.functional.softplus(wu) - 1 - wu) * self.w / (self.w @ self.w)
        h = torch.tanh(z @ self.w + self.b)
        return z + h[:, None] * u, torch.log1p((1 - h * h) * (self.w @ u))


def log_target(z: Tensor) -> Tensor:
    return -0.5 * (z[:, 0] - 1).square() - 2 * (z[:, 1] - 0.5 * z[:, 0].square()).square()


def main(dev: Device) -> None:
    torch.manual_seed(0)
    dev = dev.with_options(dtype="float32", library="torch")
    base = torch.distributions.Normal(torch.zeros(2).double(), torch.ones(2).double())
    base, flow = (base, nn.ModuleList(Planar() for _ in range(3))) | dev
    rng = default_device_rng(dev, seed=0)
    optimizer = torch.optim.Adam(flow.parameters(), lr=0.05)

    history = []
    for _ in range(50):
        z = base.loc + base.scale * rng.normal((256, 2))
        log_q = base.log_prob(z).sum(1)
        for layer in flow:
            z, log_det = layer(z)
            log_q = log_q - log_det
        elbo = (log_target(z) - log_q).mean()
        optimizer.zero_grad()
        (-elbo).backward()
        optimizer.step()
        history.append(elbo.item())

    assert get_device((base, flow, optimizer, elbo)) == dev
    assert elbo.dtype == torch.float32
    first, last = sum(history[:5]) / 5, sum(history[-5:]) / 5
    assert last > first + 0.5
    print(f"On {dev}, the ELBO rose from {first:.2f} to {last:.2f}.")


if __name__ == "__main__":
    main(gpu_device(library="torch"))
