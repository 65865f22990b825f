"""The `sim` device in torch, written in Python on the ``privateuse1`` key.

Importing this registers it, which can't be undone.
"""

import sys

from torch.utils import backend_registration

from mldevices.devices.drivers import driver_for
from mldevices.sim import recorder
from mldevices.sim.torch import registration
from mldevices.sim.torch.plugin import accelerator, autocast, generator, module, operators
from mldevices.sim.torch.plugin.memory import GPU

backend_registration._setup_privateuseone_for_python_backend("sim", module)
registration.register(GPU)
operators.register()
autocast.register()
generator.install()
accelerator.install()

recorder.add_to(driver_for("torch"))
# Stored pickles of the device's generators name this.
sys.modules["mldevices.devices.drivers.torch_sim.module"] = generator
