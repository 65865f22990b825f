"""Types that are registered with JAX's pytrees, such as Equinox's and Flax's."""

from collections.abc import Collection
from typing import Any

import jax

from mldevices.adaptors.walk.containers import Structure
from mldevices.adaptors.walk.kinds import Node
from mldevices.adaptors.walk.registry import Registered
from mldevices.devices.drivers.jax import private


class PyTree(Structure):
    """Entered by its attributes, so that no `__init__` runs. Its static fields stay static."""

    owns_all = True  # As in `jax.tree.map`.

    def static(self, obj: object) -> Collection[str]:
        keyed, tree = jax.tree_util.tree_flatten_with_path(obj, is_leaf=lambda x: x is not obj)
        _, aux = tree.node_data()
        named = {getattr(path[0], "name", None) for path, _ in keyed}
        children = {id(child) for _, child in keyed}
        level = [aux]
        in_aux: set[int] = set()
        for _ in range(4):
            in_aux.update(map(id, level))
            level = [item for x in level if isinstance(x, tuple | list) for item in x]
        return {
            name
            for _, name, value in self._attributes(obj)
            if name not in named
            and (
                id(value) in in_aux
                or (isinstance(value, int | float) and id(value) not in children)
            )
        }


def _flatten(obj: object) -> tuple[Any, Any]:
    return jax.tree_util.tree_flatten(obj, is_leaf=lambda x: x is not obj)  # type: ignore[no-any-return]


def node_for(cls: type, builtin: type | None) -> Node | None:
    if not private.is_pytree(cls):
        return None
    if builtin is None:
        return Registered(_flatten, jax.tree_util.tree_unflatten)
    return PyTree(cls, builtin)
