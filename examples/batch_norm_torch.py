"""Batch norm in torch: a device gives the CPU's gradients, and the statistics follow the model."""

import copy

import torch

from mldevices import Device, cpu_device, get_device, gpu_device


def main(dev: Device) -> None:
    torch.manual_seed(0)
    reference = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3), torch.nn.Tanh())
    model = copy.deepcopy(reference) | dev
    for training in (True, False):
        x = torch.randn(
            8, 4, requires_grad=True
        )  # It stays on the CPU, and gets its gradient there.
        gradients = []
        for net in (reference, model):
            loss = net.train(training)(x | get_device(net)).square().sum()
            gradients.append(torch.autograd.grad(loss, [x, *net.parameters()]) | cpu_device())
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)

    assert get_device(model[1].running_mean) == dev
    torch.testing.assert_close(model.state_dict() | cpu_device(), reference.state_dict())
    print(f"Gradients and running statistics on {dev} match the CPU's.")


if __name__ == "__main__":
    main(gpu_device(library="torch"))
