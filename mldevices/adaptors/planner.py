"""What a move asks of each leaf, and the plan that comes of it."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import numpy as np

from mldevices.adaptors.arrays import Abstract, Array, Dense, dense_parts
from mldevices.adaptors.history import History, models_of_orphans
from mldevices.adaptors.names import names_in, unnamed_paths
from mldevices.adaptors.plan import LIMITS, Plan, Request, Result
from mldevices.adaptors.transfer.mover import mover_for
from mldevices.adaptors.transfer.routes import cast_dtype, destination
from mldevices.adaptors.walk.graph import Branch, Graph, Visit
from mldevices.adaptors.walk.kinds import (
    ATOMS,
    NUMBER,
    TEXT,
    UNCONSTRAINED,
    Constraint,
    Custom,
    Inert,
    InPlace,
    Kind,
    Path,
)
from mldevices.devices import detection
from mldevices.devices.dtypes import is_float, parse_dtype, spell
from mldevices.devices.named import xla_device
from mldevices.devices.options import options_of
from mldevices.devices.patterns import Patterns
from mldevices.devices.places import HOST, NOWHERE, Target
from mldevices.devices.specs import parse_native
from mldevices.devices.values import CPUDevice, Device, XLADevice
from mldevices.errors import DeviceError, LeafError, quote

# For the types with a narrow range: the greatest value that rounds to 0.
_TINY = {
    "float16": 2.0**-25,
    "float8_e4m3fn": 2.0**-10,
    "float8_e4m3fnuz": 2.0**-11,
    "float8_e5m2": 2.0**-17,
    "float8_e5m2fnuz": 2.0**-18,
}


def check_state(kind: Kind, x: object, dtype: str | None, eps: float | None) -> None:
    """`eps` is what a step adds to `x` before it divides by it, or None if it doesn't divide."""
    if dtype not in _TINY:
        return
    for mover, array in dense_parts(kind, x):
        if not is_float(mover.dtype(array)) or mover.dtype(array) == dtype:
            continue
        least = math.inf if eps is None else mover.smallest(array, with_zeros=eps <= _TINY[dtype])
        if least <= _TINY[dtype]:
            problem = f"its value {least:g} would make the next step divide by 0"
        elif (largest := mover.largest(array)) >= LIMITS[dtype]:
            problem = f"its value {largest:g} would not be finite"
        else:
            continue
        raise LeafError(
            f"is an optimizer's state, and as {dtype} {problem}. Keep the model and its optimizer "
            "in float32 and compute in mixed precision, as with torch.autocast, or cast them to "
            "bfloat16."
        )


class LeafTarget(NamedTuple):
    """A `dev` of None skips the leaf."""

    dev: Device | None
    dtype: str | None = None


def _chooser(dev: Device) -> Callable[[Path, Sequence[str], Any], LeafTarget]:
    skip, dtype, rule = dev.adaptor.skip, dev.adaptor.dtype, dev._place.detail
    targets: dict[Any, Device] = {}
    # By the id of a list of names, which tied leaves share: the list, and the patterns' answer.
    answers: dict[tuple[int, int], tuple[Sequence[str], Any]] = {}

    def match(patterns: Patterns, names: Sequence[str]) -> Any:
        key = id(patterns), id(names)
        if key not in answers:
            answers[key] = names, patterns(names, None)
        return answers[key][1]

    def choose(path: Path, names: Sequence[str], leaf: object) -> LeafTarget:
        if getattr(getattr(leaf, "dtype", None), "hasobject", False):
            return LeafTarget(None)
        if skip and (match(skip, names) if isinstance(skip, Patterns) else skip(path, leaf)):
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
        if isinstance(dtype, Patterns):
            wanted = match(dtype, names)
        elif callable(dtype) and (wanted := dtype(path, leaf)) is not None:
            # A function may give an integer leaf's own dtype back, to mean "no cast".
            own = spell(wanted) == spell(getattr(leaf, "dtype", ""))
            wanted = None if own and "float" not in spell(wanted) else parse_dtype(wanted)
        return LeafTarget(target, wanted)

    return choose


# Gives each leaf its destination, whatever the options and its constraint say.
Decide = Callable[[Visit], LeafTarget]
# Given a leaf and what a move asks for it, returns what a move around that one allows.
Limit = Callable[[Any, LeafTarget], LeafTarget]
_HALVES = ("float16", "bfloat16")


class Inputs(NamedTuple):
    """All that a transaction is told, beside the structure."""

    dev: Device
    # Whether what doesn't change is copied too, as its source will be filled again.
    snapshot: bool = False
    decide: Decide | None = None
    # Given if the structure was just read from a file, so that its containers are nobody else's.
    loading: Callable[[int], object] | None = None
    limit: Limit | None = None


# Each is called after a move, with its graph and the leaves that it has placed.
observers: list[Callable[[Graph, list[Visit]], None]] = []


class Planner:
    """A structure, as one move sees it. `earlier` is the same move's view before it changed."""

    def __init__(self, x: object, inputs: Inputs, earlier: "Planner | None" = None) -> None:
        self.root, self.inputs, self.dev = x, inputs, inputs.dev
        policy = self.dev.adaptor
        rules = [r for r in (policy.skip, policy.dtype, self.dev._place.detail) if callable(r)]
        functions = [rule for rule in rules if not isinstance(rule, Patterns)]
        self.graph = graph = Graph(
            x,
            keep=partial(_is_wanted, self.dev) if policy.scalars or policy.strict else None,
            bulk=TEXT if policy.scalars else ATOMS,
            with_paths=bool(rules),
            piping=not (inputs.decide or inputs.loading),
        )
        self.usual = LeafTarget(self.dev, None if callable(policy.dtype) else policy.dtype)
        self._float32: dict[str, set[int]] = {}
        self._history: History = (
            earlier._history if earlier else History(graph, functions, bool(policy.dtype))
        )
        recalled = dict(self._history.recall(graph)) if graph.optimizers else {}
        # The parameters that only an optimizer holds, and that it knows only by number.
        self._unnamed = unnamed_paths(graph, recalled) if rules else {}
        self._names = names_in(graph) if len(functions) < len(rules) else None
        paths = graph.paths | recalled | self._unnamed
        # What the rules say of each leaf.
        self._answers = {visit: self._ask(visit, path, visit.obj) for visit, path in paths.items()}

    def again(self, x: object) -> "Planner":
        """Return the view of `x`, after other code has changed the structure."""
        return Planner(x, self.inputs, self)

    @cached_property
    def _choose(self) -> Callable[[Path, Sequence[str], object], LeafTarget]:
        return _chooser(self.dev)

    def _ask(self, visit: Visit, path: Path, x: object) -> LeafTarget:
        try:
            return self._choose(path, self.names_of(visit), x)
        except Exception as error:
            raise visit.blame(error)

    def is_skipped(self, visit: Visit) -> bool:
        """Return whether `skip=` names an object that is not a leaf."""
        skip = self.dev.adaptor.skip
        by_name = isinstance(skip, Patterns)
        return bool(skip and skip(self.names_of(visit) if by_name else visit.path(), visit.obj))

    def loaders(self) -> list[Visit]:
        """Return the loaders to pipe."""
        return [visit for visit in self.graph.loaders.values() if not self.is_skipped(visit)]

    def names_of(self, visit: Visit) -> list[str]:
        return self._names[visit] if self._names else []

    def pattern_for(self, visit: Visit) -> str | None:
        """Return the pattern that has decided on a leaf, if one has."""
        owner = self.graph.visits.get(id(visit.constraint.owner), visit)
        rules = self.dev.adaptor.skip, self.dev.adaptor.dtype
        found = (r.first_match(self.names_of(owner)) for r in rules if isinstance(r, Patterns))
        return next((pattern for pattern in found if pattern is not None), None)

    def check_names(self) -> None:
        """Refuse a rule that needs a model's names, for an optimizer that has none."""
        rules = self.dev.adaptor.skip, self.dev.adaptor.dtype
        by_name = any(isinstance(rule, Patterns) and rule.needs_names for rule in rules)
        for visit, path in self._unnamed.items():
            if path.was_read or (by_name and not self.names_of(visit)):
                raise DeviceError(
                    f"{visit.name()} has no name, so skip= and dtype= can't tell which layer it is "
                    "of. Pipe the optimizer with its model, or after it to the same device, or "
                    "build it from model.named_parameters()."
                )
        if by_name and self.dev.adaptor.dtype:
            self._check_saved_state()

    def _check_saved_state(self) -> None:
        """An optimizer's `state_dict` may have no names, though the weights beside it do."""
        unnamed = [
            visit
            for visit in self._answers
            if visit.constraint.parameter_name == "" and self.pattern_for(visit) in (None, "*")
        ]
        # For the floats of each state dict: by shape, the answers that they get.
        siblings: dict[Branch | None, dict[Any, set[str | None]]] = {}
        for visit, (dev, dtype) in self._answers.items() if unnamed else ():
            if isinstance(visit.kind, Array) and not visit.constraint.is_state:
                own, shape, _ = visit.kind.summary(visit.obj)
                if is_float(own) and shape:
                    result = cast_dtype(own, dtype if dev else None)
                    siblings.setdefault(visit.parent, {}).setdefault(shape, set()).add(result)
        mixed = [s for s in siblings.values() if len(set().union(*s.values())) > 1]
        for visit in unnamed:
            own, shape, _ = cast(Array, visit.kind).summary(visit.obj)
            result = cast_dtype(own, self.target_of(visit).dtype)
            if result != own and any(s.get(shape, {result}) != {result} for s in mixed):
                raise DeviceError(
                    f"{visit.name()} has no name, and the patterns give the weights several "
                    "dtypes. Keep the optimizer's dtypes with a pattern such as "
                    '"optimizer.*": None, or build it from model.named_parameters().'
                )

    def remember(self, plan: Plan) -> None:
        """Tell later moves of this one, once it is made."""
        if not self.graph.has_models or self.inputs.decide:
            return
        self._history.remember(self.graph, plan.results, self.names_of if self._names else None)
        if observers and self.dev._place != NOWHERE:
            placed = [visit for visit in self.graph.leaves if self.target_of(visit).dev]
            for tell in list(observers):
                tell(self.graph, placed)

    def target_of(self, visit: Visit) -> LeafTarget:
        """Return where a leaf is to go, given all that is known of it."""
        if self.inputs.decide:
            return self.inputs.decide(visit)
        target = self._constrained(visit)
        if target.dtype in _HALVES and self.graph.has_models:
            owner = visit.obj if visit.constraint.owner is None else visit.constraint.owner
            if id(owner) in self._in_float32(target.dtype):
                return target._replace(dtype="float32")
        return target

    def _in_float32(self, dtype: str) -> set[int]:
        """Return the ids of the arrays that their models keep in float32 beside `dtype`."""
        if dtype not in self._float32:
            found: set[int] = set()
            for _, model, _ in models_of_orphans(self.graph, lambda moved: True):
                found |= _ask_for_float32(model, dtype)
            self._float32[dtype] = found | _ask_for_float32(self.graph, dtype)
        return self._float32[dtype]

    def _constrained(self, visit: Visit) -> LeafTarget:
        own = visit.constraint
        if own is UNCONSTRAINED and not self.inputs.limit:
            return self._answers.get(visit, self.usual)
        owner = visit if own.owner is None else self.graph.visits.get(id(own.owner), visit)
        dev, dtype = self._answers.get(owner, self.usual)
        if own.why_on_host and not (own.may_convert and self.dev.adaptor.library):
            return LeafTarget(CPUDevice() if dev and _comes_home(visit, dev) else None)
        if owner is not visit and owner.constraint.why_on_host:
            return LeafTarget(None)
        if dtype and (owner.constraint.keep_dtype or not self._may_cast(visit, dtype)):
            dtype = None
        target = LeafTarget(dev, dtype)
        return self.inputs.limit(visit.obj, target) if self.inputs.limit else target

    def _may_cast(self, visit: Visit, dtype: str) -> bool:
        own = visit.constraint
        if own.cast_if_alike and not self._history.had_dtype(own.owner, visit.obj.dtype):
            return False
        return may_cast(own, dtype)

    def dtype_for(self, visit: Visit, x: object) -> str | None:
        """Return the dtype that would be asked for an array that is hidden in a leaf."""
        return self._ask(visit, visit.path(), x).dtype

    def plan(self) -> Plan:
        """Return the plan for the leaves, or refuse the move."""
        plan = Plan(self.dev.adaptor.strict)
        for visits in self._alike():
            self.plan_leaves(plan, visits)
        plan.check()
        for visit in self.loaders():
            plan.replace(visit, self.dev(visit.obj))
        return plan

    def _alike(self) -> Iterable[list[Visit]]:
        """Group the dense arrays of one type that nothing sets apart. Each other leaf is alone."""
        leaves, dtype = self.graph.leaves, self.usual.dtype
        if self._answers or self.inputs.decide or self.inputs.limit:
            return ([visit] for visit in leaves)
        apart = self._in_float32(dtype) if dtype in _HALVES and self.graph.has_models else ()
        groups: dict[object, list[Visit]] = defaultdict(list)
        for visit in leaves:
            x, parent = visit.obj, visit.parent
            is_usual = visit.constraint is UNCONSTRAINED and id(x) not in apart
            if is_usual and parent and isinstance(visit.kind, Dense):
                groups[type(x), parent.tied_to, visit.owned].append(visit)
            else:
                groups[visit].append(visit)
        return groups.values()

    def plan_leaves(self, plan: Plan, visits: list[Visit]) -> None:
        """Plan one leaf, or a group from `_alike`."""
        plan.visit, kind = visits[0], visits[0].kind
        dev, dtype = self.target_of(plan.visit)
        dev = None if plan.visit.constraint.overridden else dev
        try:
            request = self._request(plan.visit, dev, dtype)
            if request and isinstance(kind, Array):
                _plan_arrays(plan, kind, visits, request)
            elif request:
                plan.results[plan.visit] = _plan_other(plan, dev, request)
        except Exception as error:
            raise plan.visit.failure(error)

    def _request(self, visit: Visit, dev: Device | None, dtype: str | None) -> Request | None:
        x, kind, own, loaded = visit.obj, visit.kind, visit.constraint, bool(self.inputs.loading)
        if isinstance(kind, Inert) and kind is not NUMBER:
            return None
        copy = self.dev.adaptor.copy or (
            self.inputs.snapshot and not (visit.owned or own.overridden) and _can_change(kind, x)
        )
        if dev is None:
            is_copied = copy and isinstance(kind, Array)
            return (
                Request(Target(NOWHERE), None, True, visit.owned, loaded=loaded)
                if is_copied
                else None
            )
        request = Request(dev._target, dtype, copy, visit.owned, own.keeps_graph, loaded)
        if visit.library and not own.why_on_host and isinstance(kind, Array):
            if isinstance(kind, Dense) or isinstance(kind.refine(x), Array):
                return tied_to(visit.library, kind, x, request)
        return request


def _plan_arrays(plan: Plan, kind: Array, visits: list[Visit], request: Request) -> None:
    if len(visits) > 1 and cast(Dense, kind).are_there([v.obj for v in visits], request):
        return
    own, is_owned = plan.visit.constraint, request.owned or request.loaded
    if own.is_state:
        check_state(kind, plan.visit.obj, request.dtype, own.eps)
    for visit in visits:
        plan.visit, x = visit, visit.obj
        refined = kind.refine(x, is_owned)
        if isinstance(refined, Array):
            result = refined.plan(x, request, plan)
        else:  # It is an array of Python's objects, which is only ever copied.
            result = plan.add_dense(mover_for("numpy"), x, request) if request.copy else None
        if result:
            plan.results[visit] = result


def _plan_other(plan: Plan, dev: Device | None, request: Request) -> Result:
    x, kind = plan.visit.obj, plan.visit.kind
    if isinstance(kind, Custom):
        return partial(kind.move, x, dev)
    if isinstance(kind, Abstract):
        return partial(kind.update, x, request)
    return plan.add(_scalar_array(x), request)


def _ask_for_float32(graph: Graph, dtype: str) -> set[int]:
    found: set[int] = set()
    answered: set[Visit | None] = set()
    classes = {cls for cls, kind in graph.kinds.items() if kind.has_float32_rule(cls)}
    for branch in reversed(graph.branches) if classes else ():
        if branch.parent in answered:
            answered.add(branch)
        elif type(branch.obj) in classes and isinstance(branch.kind, InPlace):
            try:
                arrays = branch.kind.float32_arrays(branch.obj, dtype)
            except DeviceError as error:
                raise branch.blame(error)
            if arrays is not None:
                answered.add(branch)
                found.update(map(id, arrays))
    return found


def may_cast(constraint: Constraint, dtype: str) -> bool:
    narrow = dtype.startswith(("float16", "bfloat16", "float8"))
    return not (constraint.keep_dtype or (constraint.is_sum and narrow))


def _comes_home(visit: Visit, dev: Device) -> bool:
    if dev._place != HOST or visit.constraint.overridden or not isinstance(visit.kind, Array):
        return False
    return visit.kind.locate(visit.obj)[1] not in (HOST, NOWHERE)


def _can_change(kind: Kind, x: object) -> bool:
    if not isinstance(kind, Array):
        return True
    return any(not mover.immutable for mover, _ in kind.dense_parts(x))


def _is_wanted(dev: Device, obj: object, kind: Inert, parent: Branch) -> bool:
    """Return whether a number is to become an array, or `strict` must look into an object."""
    if kind is not NUMBER:
        return kind.may_hold_arrays and dev.adaptor.strict
    wanted = dev.adaptor.scalars
    if isinstance(wanted, bool) or parent.library:
        return wanted is True and not parent.library
    return bool in wanted if type(obj) is bool else isinstance(obj, wanted)


def _scalar_array(number: object) -> Any:
    array = np.array(number)
    if array.dtype.hasobject:
        raise LeafError("is too large for a 64-bit integer. Leave it out with skip=.")
    return array


def tied_to(library: str, kind: Array, x: object, request: Request) -> Request:
    """Keep the arrays of a model or a distribution in the one library that it works with."""
    own, target = kind.library_of(x), request.target
    if own != library:
        usable = target.default_library and not detection.why_not(library, target.place)
        return (
            request._replace(target=target._replace(default_library=library)) if usable else request
        )
    if target.library in (None, library):
        return request
    dst = destination(mover_for(own), target)
    if dst.name != own:
        raise LeafError(
            f"belongs to an object that only works with {library} arrays, so it can't become "
            f"a {dst.name} array. Move its arrays on their own, such as model.state_dict()."
        )
    return request
