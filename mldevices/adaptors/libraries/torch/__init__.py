"""torch: tensors, and the objects that hold them."""

import torch

from mldevices.adaptors.libraries.torch import containers, modules, optimizers, programs
from mldevices.adaptors.libraries.torch.parameters import DENSE
from mldevices.adaptors.libraries.torch.tensors import MOVER
from mldevices.adaptors.walk.kinds import A_DEVICE, GENERATOR, LOADER, RUNTIME, Inert
from mldevices.devices.libraries.torch import private

__all__ = ["KINDS", "MOVER"]

KINDS = {
    torch.Tensor: DENSE,
    torch.nn.Module: modules.ModuleNode(),
    torch.jit.ScriptModule: programs.ScriptNode(),
    "torch.ExportedProgram": programs.Exported(),
    torch.fx.GraphModule: programs.GraphModuleNode(),
    torch.fx.Graph: RUNTIME,
    torch.utils.data.Dataset: containers.DatasetNode,
    torch.device: A_DEVICE,
    torch.optim.Optimizer: optimizers.OptimizerNode(),
    torch.optim.lr_scheduler.LRScheduler: optimizers.SchedulerNode(),
    torch.amp.GradScaler: optimizers.ScalerNode(),
    torch.nn.utils.rnn.PackedSequence: containers.PackedSequenceNode,
    torch.distributions.Distribution: containers.DistributionNode,
    torch.distributions.Transform: containers.DistributionNode,
    torch.utils.data.DataLoader: LOADER,
    torch.utils.data.IterableDataset: LOADER,
    private.LOADER_ITERATOR: LOADER,
    torch.utils.data.Sampler: Inert("a sampler, which works on the host"),
    type(torch.default_generator): GENERATOR,
    **dict.fromkeys((torch.Size, torch.dtype), Inert("not an array")),
}
