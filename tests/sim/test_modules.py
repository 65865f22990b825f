"""torch's own samples of its modules, forward and backward, beside the CPU."""

import pytest
import torch
from torch.nn.modules.lazy import LazyModuleMixin
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

from mldevices import cpu_device

pytestmark = pytest.mark.filterwarnings("ignore")


def results(info, device):
    torch.manual_seed(0)
    for sample in info.module_inputs_func(info, "cpu", torch.float64, True, training=True):
        if (given := sample.forward_input) is None:
            continue
        made = sample.constructor_input
        module = info.module_cls(*made.args, **made.kwargs).to(device, torch.float64)
        args, kwargs = device((given.args, given.kwargs))
        if isinstance(module, LazyModuleMixin):  # It draws its weights from the device's generator.
            module(*args, **kwargs)
            torch.manual_seed(0)
            for weight in module.parameters():
                weight.detach().copy_(torch.rand(weight.shape))
        outputs = [x for x in tree_leaves(module(*args, **kwargs)) if torch.is_tensor(x)]
        inputs = [*tree_leaves((args, kwargs)), *module.parameters()]
        inputs = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
        losses = [x.square().sum() for x in outputs if x.requires_grad]
        assert all(x.device == torch.device(device) for x in outputs if x.requires_grad)
        grads = torch.autograd.grad(losses, inputs, allow_unused=True) if losses else ()
        yield tree_map_only(torch.Tensor, torch.Tensor.cpu, (outputs, grads))


@pytest.mark.parametrize("info", module_db, ids=lambda info: info.name)
def test_a_module_gives_the_results_of_the_cpu(info, sim):
    expected = list(results(info, cpu_device()))
    assert expected
    torch.testing.assert_close(list(results(info, sim)), expected, equal_nan=True)
