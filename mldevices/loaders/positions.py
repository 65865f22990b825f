"""A loader's saved position, which fetching ahead would carry past the caller's last batch."""

import copy
from typing import Any

from mldevices.errors import DeviceError, summarize

# The names that torchdata, Hugging Face and Grain use.
SAVERS = ("state_dict", "get_state")
RESTORERS = ("load_state_dict", "set_state")
# By the owner's id and the method's name: what it gave, or raised.
Positions = dict[tuple[int, str], Any]


def savers_of(*owners: Any) -> list[tuple[Any, str]]:
    distinct = {id(owner): owner for owner in owners}.values()
    return [(o, name) for o in distinct for name in SAVERS if callable(getattr(o, name, None))]


def save(savers: list[tuple[Any, str]]) -> Positions:
    positions: Positions = {}
    for owner, name in savers:
        try:
            positions[id(owner), name] = copy.deepcopy(getattr(owner, name)())
        except Exception as error:
            positions[id(owner), name] = error.with_traceback(None)
    return positions


def recall(positions: Positions, owner: Any, name: str, has_arguments: bool) -> Any:
    saved = positions.get((id(owner), name), DeviceError("it was not saved"))
    if not (has_arguments or isinstance(saved, Exception)):
        return copy.deepcopy(saved)
    why = "it is saved without arguments" if has_arguments else summarize(saved)
    raise DeviceError(
        f"The loader has run ahead of your last batch, and its {name}() from then is not known: "
        f"{why}. Pass prefetch=0, or ask between epochs."
    )
