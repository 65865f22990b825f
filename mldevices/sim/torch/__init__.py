"""The simulated GPU as a torch device, written in Python on the ``privateuse1`` key.

Importing this registers it, which can't be undone.
"""

import sys

import torch
from torch.utils import backend_registration

from mldevices.devices.hardware.driver import driver_for
from mldevices.sim import recorder
from mldevices.sim.torch import autocast, kernels, module, recurrent

backend_registration._setup_privateuseone_for_python_backend("sim", module)
# Autograd would run on a thread that has no line of the user's, or that it failed to start, if
# a backward pass came before this device.
torch.autograd.set_multithreading_enabled(False)

# A registration lasts as long as its library.
_operators, _fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
kernels.register(_operators, _fallbacks)
recurrent.register(_operators)
autocast.register(_operators, _fallbacks)
module.stand_in_for_cpp(_operators)


recorder.add_to(driver_for("torch"))
# Stored pickles of the device's generators name this.
sys.modules["mldevices.devices.libraries.torch_sim.module"] = module
