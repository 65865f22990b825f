"""Which library and which dtype an array ends up in."""

from functools import lru_cache

from mldevices.adaptors.transfer.mover import Mover, mover_for
from mldevices.devices.dtypes import is_complex, is_float
from mldevices.devices.hardware import detection
from mldevices.devices.hardware.places import HOST, NOWHERE, Target
from mldevices.errors import LeafError

# What a dtype may narrow to when the device lacks it, the widest first.
_NARROWER = {
    "float128": ("float64", "float32"),
    "float96": ("float64", "float32"),
    "float64": ("float32",),
    "complex256": ("complex128", "complex64"),
    "complex192": ("complex128", "complex64"),
    "complex128": ("complex64",),
    "int64": ("int32",),
    "uint64": ("uint32",),
}


def destination(src: Mover, target: Target) -> Mover:
    """Return the library in which an array of `src` arrives at `target`."""
    place, library = target.place, target.library
    if library is None and place == NOWHERE:
        return src
    if library is None:
        homeless = place == HOST and not detection.reaches_host(src.name)
        library = detection.default_library(target) if src.name == "numpy" or homeless else src.name
    reason = detection.why_not(library, place)
    if reason:
        able = detection.first_library(place)
        raise LeafError(
            f"would be a {library} array, and {library} cannot reach {target}: {reason}. "
            f"Pass library={able!r} to convert it, or leave it where it is with skip=."
        )
    return mover_for(library)


@lru_cache(maxsize=256)
def cast_dtype(dtype: str, wanted: str | None) -> str:
    """Return what the policy makes of `dtype`, on a device that holds everything."""
    if wanted is None or wanted == "preserve":
        return dtype
    if is_complex(dtype):
        return "complex128" if wanted == "float64" else "complex64"
    return wanted if is_float(dtype) else dtype


def result_dtype(dtype: str, wanted: str | None, dst: Mover, target: Target) -> str:
    """Return the dtype that an array has in `dst` at `target`, or raise with the fix."""
    result = cast_dtype(dtype, wanted)
    if dst.holds(result, target.place):
        return result
    inexact = is_float(dtype) or is_complex(dtype)
    asked = inexact and wanted not in (None, "preserve")
    narrower = next((n for n in _NARROWER.get(result, ()) if dst.holds(n, target.place)), None)
    if narrower and not asked and wanted != "preserve":
        return narrower
    what = f"is {dtype}" if result == dtype else f"would be cast to {result}"
    cause = ', and dtype="preserve" forbids narrowing it' if narrower and not asked else ""
    fix = 'Pass dtype="float32" to cast it' if inexact else "Cast it first"
    advice = (f"{what}, which {dst.name} cannot hold on {target}{cause}.", dst.why_not_held(result))
    raise LeafError(f"{' '.join(filter(None, advice))} {fix}, or leave it where it is with skip=.")
