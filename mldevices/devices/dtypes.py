"""Dtypes by name, so that a policy needs no array library."""

from mldevices.errors import DeviceError, quote, unknown

FLOATS = ("float16", "bfloat16", "float32", "float64")
# The float type that each of these computes in.
PRECISIONS = dict(
    zip(FLOATS, FLOATS), complex32="float16", complex64="float32", complex128="float64"
)
_SMALL_FLOATS = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_SPELLINGS = {
    alias: name
    for name, aliases in {
        "float16": "half fp16 f16 f2",
        "bfloat16": "bf16",
        "float32": "single fp32 f32 f4",
        "float64": "double fp64 f64 f8",
    }.items()
    for alias in (name, *aliases.split())
} | {name: name for name in _SMALL_FLOATS}


def spell(dtype: object) -> str:
    """Return the bare name of any library's dtype: ``torch.half`` gives ``"float16"``."""
    if dtype is float:
        return "float64"
    if isinstance(dtype, type):
        dtype = dtype.__name__
    elif not isinstance(dtype, str):
        dtype = getattr(dtype, "name", None) or quote(dtype)
    return str(dtype).strip().lower().rpartition(".")[2].lstrip("<>=")


def parse_dtype(dtype: object) -> str:
    """Return ``"preserve"`` or the name of a float type; refuse anything else."""
    name = spell(dtype)
    if name == "preserve":
        return name
    if name in _SPELLINGS:
        return _SPELLINGS[name]
    if name == "float":
        raise DeviceError(
            "dtype 'float' is 32 bits to some libraries and 64 to others. "
            "Write 'float32' or 'float64'."
        )
    if name.startswith(("int", "uint", "bool", "complex", "long", "str")):
        raise DeviceError(
            f"dtype {quote(dtype)} is not a real float type. Only floats are cast, and complex "
            f"numbers follow them. Choose from: {', '.join(FLOATS)}, preserve."
        )
    raise unknown("dtype", dtype, (*FLOATS, "preserve"))


def is_float(name: str) -> bool:
    return name.startswith(("float", "bfloat"))


def is_complex(name: str) -> bool:
    return name.startswith("complex")
