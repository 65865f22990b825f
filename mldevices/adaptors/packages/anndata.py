"""AnnData. It checks its arrays only when they are set or read, so it is made anew."""

from collections.abc import Sequence
from typing import Any

from mldevices.adaptors.walk.kinds import Attr, Inert, Parts, Rebuilt
from mldevices.errors import LeafError, summarize

_TABLES = ("layers", "obsm", "varm", "obsp", "varp")
_ON_DISK = Inert("a store on disk")


class AnnDataNode(Rebuilt):
    def why_left(self, obj: Any, in_object: bool) -> Inert | None:
        return _ON_DISK if obj.isbacked else None

    def split(self, obj: Any) -> Parts:
        children = [obj.X, *(dict(getattr(obj, name)) for name in _TABLES)]
        return Parts([*map(Attr, ("X", *_TABLES))], children, len(children))

    def create(self, obj: Any, parts: Parts, fixed: Sequence[Any]) -> Any:
        rest = {"obs": obj.obs.copy(), "var": obj.var.copy(), "uns": dict(obj.uns), "raw": obj.raw}
        try:
            return type(obj)(**dict(zip(map(str, parts.keys), fixed)), **rest)
        except (TypeError, ValueError) as error:
            raise LeafError(
                f"is an AnnData, which can't hold the moved arrays ({summarize(error)}). "
                "Move its .X on its own."
            ) from error


KINDS = {"anndata.AnnData": AnnDataNode()}
