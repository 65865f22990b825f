"""MLX's optimizers, which keep their rate among their state."""

from collections.abc import Iterable
from typing import Any

from mldevices.adaptors.walk.containers import Structure
from mldevices.adaptors.walk.kinds import Rule


class OptimizerNode(Structure):
    owns_all = True

    def rules(self, obj: Any) -> Iterable[tuple[Any, Rule]]:
        return [(vars(obj).get("_state", {}).get("learning_rate"), Rule(exact=True))]


KINDS = {"Optimizer": OptimizerNode}
