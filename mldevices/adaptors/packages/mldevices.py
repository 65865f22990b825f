"""Our own classes."""

from functools import partial
from typing import Any

from mldevices.adaptors.arrays import Array, Likeness
from mldevices.adaptors.arrays.composite import MASKED, RAW
from mldevices.adaptors.arrays.sparse import WRAPPED
from mldevices.adaptors.plan import Plan, Request, Result
from mldevices.adaptors.transfer.mover import Mover, mover_for
from mldevices.adaptors.transfer.routes import destination, result_dtype
from mldevices.adaptors.walk.kinds import A_DEVICE, LOADER, RUNTIME
from mldevices.adaptors.wrappers import MaskedArray, RawArray, SparseArray
from mldevices.devices.options import Adaptor
from mldevices.devices.places import NOWHERE, Place
from mldevices.devices.values import Device
from mldevices.errors import LeafError


class _Generator(Array):
    """A `DeviceRNG`, which goes where the arrays that it draws would."""

    def dense_part(self, x: object) -> tuple[Mover, object]:
        raise LeafError("is a random generator")

    def dense_parts(self, x: object) -> list[tuple[Mover, object]]:
        return []

    def library_of(self, x: Any) -> str:
        return str(x._target.library)

    def locate(self, x: Any) -> tuple[str, Place, object]:
        return x._target.library, x._target.place, x._target.handle

    def likeness(self, x: Any) -> Likeness:
        return Likeness(*self.locate(x), None, x._floats)

    def summary(self, x: Any) -> tuple[str, tuple[int, ...], int]:
        return f"{x._floats} (generator)", (), 0

    def plan(self, x: Any, request: Request, plan: Plan) -> Result | None:
        old, target = x._target, request.target
        if target.place == NOWHERE:
            target = old._replace(library=target.library or old.library)
        stays = target.place == old.place
        src = mover_for(old.library)
        dst = src if stays and target.library in (None, src.name) else destination(src, target)
        floats = result_dtype(x._floats, request.dtype, dst, target)
        if stays and dst is src and floats == x._floats and not request.copy:
            return None
        return partial(x._moved, target._replace(library=dst.name), floats, request.copy)


KINDS = {
    "mldevices.DeviceIterator": LOADER,
    "mldevices.Loop": LOADER,
    "mldevices.DeviceRNG": _Generator(),
    Device: A_DEVICE,
    Adaptor: RUNTIME,
    RawArray: RAW,
    MaskedArray: MASKED,
    SparseArray: WRAPPED,
}
