"""What a move asks of each leaf, and the plan that comes of it."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mldevices.adaptors.arrays.kinds import Abstract, Array
from mldevices.adaptors.arrays.plan import Plan, Request, Result
from mldevices.adaptors.move import parameter_paths
from mldevices.adaptors.transfer.mover import mover_for
from mldevices.adaptors.transfer.policy import destination
from mldevices.adaptors.walk.collect import Branch, Graph, Visit
from mldevices.adaptors.walk.kinds import ATOMS, NUMBER, TEXT, Custom, Inert, Kind
from mldevices.adaptors.walk.paths import Path
from mldevices.devices.dtypes import parse_dtype, spell
from mldevices.devices.hardware import detection
from mldevices.devices.hardware.places import NOWHERE, Target
from mldevices.devices.hardware.specs import parse_native
from mldevices.devices.named import xla_device
from mldevices.devices.options import options_of
from mldevices.devices.values import Device, XLADevice
from mldevices.errors import DeviceError, LeafError, quote, summarize
from mldevices.interrupts import clear_frames, raise_if_interrupt


class LeafTarget(NamedTuple):
    """A `dev` of None skips the leaf."""

    dev: Device | None
    dtype: str | None = None


def _chooser(dev: Device) -> Callable[[Path, Any], LeafTarget]:
    skip, dtype, rule = dev.adaptor.skip, dev.adaptor.dtype, dev._place.detail
    targets: dict[Any, Device] = {}

    def choose(path: Path, leaf: Any) -> LeafTarget:
        if getattr(getattr(leaf, "dtype", None), "hasobject", False) or (skip and skip(path, leaf)):
            return LeafTarget(None)
        target, wanted = dev, dtype
        if callable(rule):
            sharding = rule(path, leaf)
            if not isinstance(sharding, Hashable) or sharding not in targets:
                if isinstance(sharding, XLADevice):
                    targets[sharding] = sharding.with_options(**options_of(dev.adaptor))
                elif hasattr(sharding, "__index__") or parse_native(sharding):
                    targets[sharding] = xla_device(sharding, **options_of(dev.adaptor))
                else:
                    raise LeafError(f"got {quote(sharding)} from the function, not a Sharding.")
            target = targets[sharding]
        if callable(dtype) and (wanted := dtype(path, leaf)) is not None:
            # A function may give an integer leaf's own dtype back, to mean "no cast".
            own = spell(wanted) == spell(getattr(leaf, "dtype", ""))
            wanted = None if own and "float" not in spell(wanted) else parse_dtype(wanted)
        return LeafTarget(target, wanted)

    return choose


# Gives each leaf its destination, whatever the options and its constraint say.
Decide = Callable[[Visit], LeafTarget]
_COPY_ONLY = Request(Target(NOWHERE), copy=True)


class Planner:
    """A structure, as one move sees it. A `snapshot` also copies what doesn't change."""

    def __init__(
        self,
        x: Any,
        dev: Device,
        snapshot: bool = False,
        decide: Decide | None = None,
        loaded: bool = False,
    ) -> None:
        policy = dev.adaptor
        self.dev, self.snapshot, self._decide, self._loaded = dev, snapshot, decide, loaded
        self._functions = list(filter(callable, (policy.skip, policy.dtype, dev._place.detail)))
        # What those functions said of each leaf.
        self._answers: dict[Visit, LeafTarget] = {}
        ask = partial(_ask, _chooser(dev), self._answers)
        self.graph = Graph(
            x,
            keep=partial(_is_wanted, dev) if policy.scalars or policy.strict else None,
            on_leaf=ask if self._functions else None,
            bulk=TEXT if policy.scalars else ATOMS,
        )
        self.owned = self.graph.owned()
        self.usual = LeafTarget(dev, None if callable(policy.dtype) else policy.dtype)
        for visit, path in parameter_paths.recall(self.graph, self._functions):
            ask(visit, path)

    def remember_models(self) -> None:
        if not self._decide:
            parameter_paths.remember(self.graph, self._functions)

    def target_of(self, visit: Visit) -> LeafTarget:
        """Return where a leaf is to go, given all that is known of it."""
        if self._decide:
            return self._decide(visit)
        own = visit.constraint
        owner = visit if own.owner is None else self.graph.visits.get(id(own.owner), visit)
        dev, dtype = self._answers.get(owner, self.usual)
        if own.why_on_host or owner.constraint.why_on_host:
            return LeafTarget(None)
        return LeafTarget(dev, None if own.keep_dtype or owner.constraint.keep_dtype else dtype)

    def plan_leaf(self, plan: Plan, visit: Visit) -> Result | None:
        x, kind, owned = visit.obj, visit.kind, visit in self.owned
        dev, dtype = self.target_of(visit)
        copy = self.dev.adaptor.copy or (self.snapshot and not owned and _can_change(kind, x))
        if isinstance(kind, Inert) and kind is not NUMBER:
            return None
        if visit.constraint.overridden:
            dev, copy = None, self.dev.adaptor.copy
        if dev is not None:
            if isinstance(kind, Custom):
                return partial(kind.move, x, dev)
            request = Request(
                dev._target, dtype, copy, owned, visit.constraint.keeps_graph, self._loaded
            )
        elif copy and isinstance(kind, Array):
            request = _COPY_ONLY._replace(owned=owned, loaded=self._loaded)
        else:
            return None
        plan.visit = visit
        try:
            if isinstance(kind, Abstract):
                return partial(kind.update, x, request)
            if not isinstance(kind, Array):
                return plan.add(_scalar_array(x), request)
            kind = kind.refine(x, owned or self._loaded)
            if not isinstance(kind, Array):
                return plan.add_dense(mover_for("numpy"), x, request) if request.copy else None
            if visit.library and dev is not None:
                request = tied_to(visit.library, kind, x, request)
            return kind.plan(x, request, plan)
        except Exception as error:
            raise blame(visit, error)


def _ask(
    choose: Callable[[Path, Any], LeafTarget],
    answers: dict[Visit, LeafTarget],
    visit: Visit,
    path: Path,
) -> None:
    try:
        answers[visit] = choose(path, visit.obj)
    except Exception as error:
        raise visit.blame(error)


def _can_change(kind: Kind, x: Any) -> bool:
    return not (isinstance(kind, Array) and mover_for(kind.library_of(x)).immutable)


def _is_wanted(dev: Device, obj: Any, kind: Inert, parent: Branch) -> bool:
    """Return whether a number is to become an array, or `strict` must look into an object."""
    if kind is not NUMBER:
        return kind.may_hold_arrays and dev.adaptor.strict
    wanted = dev.adaptor.scalars
    if isinstance(wanted, bool) or parent.library:
        return wanted is True and not parent.library
    return bool in wanted if type(obj) is bool else isinstance(obj, wanted)


def _scalar_array(number: Any) -> Any:
    array = np.array(number)
    if array.dtype.hasobject:
        raise LeafError("is too large for a 64-bit integer. Leave it out with skip=.")
    return array


def tied_to(library: str, kind: Array, x: Any, request: Request) -> Request:
    """Keep the arrays of a model or a distribution in the one library that it works with."""
    src, target = mover_for(kind.library_of(x)), request.target
    if src.name != library:
        usable = target.default_library and not detection.why_not(library, target.place)
        return (
            request._replace(target=target._replace(default_library=library)) if usable else request
        )
    dst = destination(src, target)
    if dst is not src:
        raise LeafError(
            f"belongs to an object that only works with {library} arrays, so it can't become "
            f"a {dst.name} array. Move its arrays on their own, such as model.state_dict()."
        )
    return request


def blame(visit: Visit, error: Exception) -> BaseException:
    if isinstance(error, DeviceError):
        return visit.blame(error)
    raise_if_interrupt(error)
    clear_frames(error)
    return visit.fault(f"could not be moved: {summarize(error)}. Leave it out with skip=.", error)
