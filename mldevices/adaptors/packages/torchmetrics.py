"""torchmetrics, whose state is sums and counts."""

from collections.abc import Iterator
from typing import Any

from mldevices.adaptors.torch.modules import ModuleNode
from mldevices.adaptors.walk.graph import Graph
from mldevices.adaptors.walk.kinds import Constraint


class MetricNode(ModuleNode):
    def constraints(self, obj: Any) -> Iterator[tuple[Any, Constraint]]:
        # The state is in attributes, and their defaults in a dict.
        state = obj.metric_state
        defaults = [x for x in vars(obj).values() if type(x) is dict and x.keys() == state.keys()]
        for x in (obj, *(leaf.obj for leaf in Graph([state, defaults]).leaves)):
            yield x, Constraint(is_sum=True)


KINDS = {"torchmetrics.Metric": MetricNode()}
