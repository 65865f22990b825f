"""Random numbers from a torch generator."""

from typing import Any

import torch

from mldevices.adaptors.transfer.host import Shape
from mldevices.adaptors.transfer.mover import Sampler


class TorchSampler(Sampler):
    def __init__(self, device: Any, seed: int) -> None:
        self._device = device
        try:
            self.native = torch.Generator(device)
        except RuntimeError:  # A plug-in device may have no generator of its own.
            self.native = torch.Generator("cpu")
        # The CPU's reads only the low 32 bits.
        self.native.manual_seed(seed ^ ((seed >> 32) * 0x9E3779B1 & 0xFFFFFFFF))

    def _draw(self, function: Any, dtype: str, *args: Any) -> Any:
        generator = self.native
        drawn = function(
            *args, generator=generator, dtype=getattr(torch, dtype), device=generator.device
        )
        return drawn.to(self._device)

    def uniform(self, shape: Shape, dtype: str) -> Any:
        return self._draw(torch.rand, dtype, shape)

    def normal(self, shape: Shape, dtype: str) -> Any:
        return self._draw(torch.randn, dtype, shape)

    def integers(self, low: int, high: int, shape: Shape, dtype: str) -> Any:
        return self._draw(torch.randint, dtype, low, high, shape)
