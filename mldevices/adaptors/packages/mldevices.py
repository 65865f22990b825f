"""Our own classes."""

from mldevices.adaptors.arrays.composite import MASKED, RAW
from mldevices.adaptors.arrays.sparse import WRAPPED
from mldevices.adaptors.walk.kinds import A_DEVICE, RUNTIME
from mldevices.adaptors.wrappers import MaskedArray, RawArray, SparseArray
from mldevices.devices.options import Adaptor
from mldevices.devices.values import Device

KINDS = {
    Device: A_DEVICE,
    Adaptor: RUNTIME,
    RawArray: RAW,
    MaskedArray: MASKED,
    SparseArray: WRAPPED,
}
