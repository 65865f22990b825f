"""scikit-learn's estimators, of which only some work with other arrays than NumPy's."""

from typing import Any

from mldevices.adaptors.walk.containers import Structure
from mldevices.adaptors.walk.kinds import Inert

_HOST_ONLY = Inert("an estimator that doesn't declare array API support", hides=True)


class EstimatorNode(Structure):
    def why_left(self, obj: Any, in_object: bool) -> Inert | None:
        tags = obj.__sklearn_tags__() if hasattr(obj, "__sklearn_tags__") else None
        # A pipeline has no arrays of its own, and each of its steps answers for itself.
        return (
            None
            if getattr(tags, "array_api_support", False) or hasattr(obj, "steps")
            else _HOST_ONLY
        )


KINDS = {"BaseEstimator": EstimatorNode}
