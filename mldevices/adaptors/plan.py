"""The plan of a move: which dense arrays must travel, and what is then made of them or edited."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

from mldevices.adaptors.journal import NOTHING_MOVED, Journal
from mldevices.adaptors.transfer import host, pending
from mldevices.adaptors.transfer.mover import Mover, OwnDtypes
from mldevices.adaptors.transfer.routes import Route, find_route
from mldevices.adaptors.walk.graph import Visit
from mldevices.adaptors.walk.kinds import Kind, Leaf
from mldevices.adaptors.walk.registry import Kinds
from mldevices.devices.places import HOST, Target
from mldevices.errors import DeviceError, LeafError, at, caused, summarize, warn
from mldevices.interrupts import clear_frames, raise_if_interrupt

# Gives a leaf's result, once the transfers have run.
Result = Callable[[], Any]
# The least value that rounds to infinity, or to NaN in a type that has no infinity.
LIMITS = {
    "float8_e4m3fnuz": 248.0,
    "float8_e4m3fn": 464.0,
    "float8_e5m2": 61440.0,
    "float8_e5m2fnuz": 61440.0,
    "float16": 65520.0,
    "bfloat16": (2 - 2**-8) * 2.0**127,
    "float32": (2 - 2**-24) * 2.0**127,
    "complex64": (2 - 2**-24) * 2.0**127,
    "float64": float("inf"),
    "complex128": float("inf"),
}


class Request(NamedTuple):
    """What is wanted of one array."""

    target: Target
    # None, "preserve" or the name of a float type.
    dtype: str | None = None
    # Whether the result must not share memory with the source, even if nothing changes.
    copy: bool = False
    # Whether it belongs to a container that is edited.
    owned: bool = False
    keeps_graph: bool = False
    # Whether it was just read from a file, so that no gradient is owed to it.
    loaded: bool = False

    def into(self, library: str) -> Request:
        return self._replace(target=self.target._replace(library=library))


class Movable(Leaf):
    """The kind of a leaf that can say which transfers it needs."""

    def refine(self, x: Any, owned: bool = False) -> Kind:
        """Return the kind of this one object, where its type doesn't decide that."""
        return self

    def plan(self, x: Any, request: Request, plan: Plan) -> Result | None:
        """Add the transfers that `x` needs to `plan`. Return None if `x` is its own result."""
        raise NotImplementedError


class Job:
    """One dense array's transfer. Calling it gives the result."""

    __slots__ = ("result", "route", "source", "visit")

    def __init__(self, route: Route, source: Any, visit: Visit) -> None:
        self.route, self.source, self.visit = route, source, visit
        self.result: Any = None

    def __call__(self) -> Any:
        return self.result

    def explain(self, error: Exception) -> BaseException:
        """Return the error for the user, when this array could not be moved."""
        raise_if_interrupt(error)
        clear_frames(error)  # They hold the buffers of the failed attempt.
        if isinstance(error, DeviceError):
            return at(self.visit.name(), error)
        route = self.route
        shape, nbytes = route.src.summary(self.source)[1], route.size(self.source)
        text = summarize(error)
        if route.dst.driver.is_out_of_memory(error) or route.src.driver.is_out_of_memory(error):
            problem = (
                f"needs {nbytes} bytes, and {route.target} is out of memory ({text})."
                f"{NOTHING_MOVED} Free memory there, move less at once, or pass a smaller dtype "
                'such as "float16".'
            )
        else:
            problem = (
                f"({route.dtype}, shape {shape}) could not be moved to {route.target} with "
                f"{route.dst.name}: {text}. Convert it first, or leave it where it is with skip=."
            )
        return caused(f"{self.visit.name()} {problem}", error)


class Step(Protocol):
    """What is done once a batch's arrays have arrived."""

    def run(self, journal: Journal) -> None: ...


class Edit(Step):
    """A change to one of the caller's objects."""

    visit: Visit

    def do(self) -> None:
        raise NotImplementedError

    def undo(self) -> None:
        """It must be safe whether `do` ran wholly, partly or not at all."""

    def run(self, journal: Journal) -> None:
        journal.on_failure(self.undo)
        try:
            self.do()
        except DeviceError:
            raise
        except Exception as error:
            raise self.visit.fault(f"cannot be changed in place: {summarize(error)}.", error)


class Batch(NamedTuple):
    """Jobs that are sent together, and the steps that follow them."""

    jobs: list[Job]
    steps: list[Step]


class Plan:
    """What one move is to do. A `dry` plan will not be run, and copies nothing."""

    def __init__(self, strict: bool = False, dry: bool = False) -> None:
        self.strict, self.dry = strict, dry
        # The leaf that is being planned.
        self.visit: Visit
        self.jobs: list[Job] = []
        # For each leaf that gets a new object: what gives that.
        self.results: dict[Visit, Result] = {}
        self.edits: list[Edit] = []
        # Edits that depend on the other edits.
        self.last_edits: list[Edit] = []
        # What the user is to be told, of the first leaf that it is true of.
        self.warnings: dict[str, Visit] = {}
        # What a library does once in a move, and has done.
        self.done: set[object] = set()
        self._all_routes: dict[Hashable, dict[Hashable, Route]] = defaultdict(dict)
        # The latest request, and the routes for it.
        self._request: Request | None = None
        self._routes: dict[Hashable, Route] = {}
        self._kinds = Kinds()

    def route(self, mover: Mover, x: Any, request: Request) -> Route:
        """Arrays that may share memory must get one and the same route, to share it on arrival."""
        if request is not self._request:  # Leaves come in runs, and a request is slow to hash.
            self._request, self._asks_for_layout = request, request.target.asks_for_layout
            self._routes = self._all_routes[request.target, request.dtype, request.copy]
        target = request.target
        key = mover, mover.group_of(x), self._asks_for_layout and not mover.has_layout(x, target)
        route = self._routes.get(key)
        if route is None:
            route = self._routes[key] = find_route(mover, x, target, request.dtype, request.copy)
        return route

    def add(self, x: object, request: Request) -> Result:
        """Plan one part of a larger leaf."""
        kind = self._kinds[type(x)]
        kind = kind.refine(x) if isinstance(kind, Movable) else kind
        return (isinstance(kind, Movable) and kind.plan(x, request, self)) or (lambda: x)

    def add_dense(self, mover: Mover, x: Any, request: Request) -> Result | None:
        route = self.route(mover, x, request)
        if route.result is not None or self.dry:
            return None if route.idle else self.add_job(route, x)
        from mldevices.adaptors.wrappers import RawArray  # It is slow to import, and seldom needed.

        words, dtype = (
            (mover.to_words(x), route.dtype) if isinstance(mover, OwnDtypes) else (x, x.dtype)
        )
        (plain,) = mover.export([words], route.leaving)
        data = host.as_bytes(plain).reshape(*x.shape, -1 if x.size else plain.itemsize)
        moved = self.add(data, request.into(route.dst.name))
        return lambda: RawArray(moved(), dtype)

    def add_job(self, route: Route, x: object) -> Job:
        job = Job(route, x, self.visit)
        self.jobs.append(job)
        return job

    def replace(self, visit: Visit, new: object) -> None:
        """Give a leaf a result that needs no transfer."""
        self.results[visit] = lambda: new

    def fetch(self, arrays: list[Any]) -> list[Any]:
        """Return `arrays` in NumPy at once, for a leaf that must be reshaped on the host."""
        side = Plan()
        side.visit = self.visit
        results = [side.add(x, Request(Target(HOST, library="numpy"))) for x in arrays]
        for jobs in by_route(side.jobs).values():
            start(jobs)
        pending.finish()
        return [result() for result in results]

    def warn_once(self, message: str) -> None:
        self.warnings.setdefault(message, self.visit)

    def check(self) -> None:
        """Give the warnings, and refuse the casts that would lose a value."""
        for message, visit in self.warnings.items():
            warn(f"{visit.name()} {message}")
        checked = [job for job in self.jobs if self.strict or job.route.narrows_floats]
        for job in checked:
            try:
                _check_stays_finite(job.route, job.source)
            except Exception as error:
                raise job.explain(error)
        for job in checked:
            route = job.route
            if route.narrows_floats and not route.target.narrows:
                return warn(
                    f"{job.visit.name()} is {route.dtype}, which {route.dst.name} cannot "
                    f"hold on {route.target}, so it and any like it become {route.cast}. "
                    'Pass dtype="float32" to say so, or dtype="preserve" to refuse. '
                    + route.dst.why_not_held(route.dtype)
                )


def by_route(jobs: list[Job]) -> dict[Route, list[Job]]:
    found: dict[Route, list[Job]] = defaultdict(list)
    for job in jobs:
        found[job.route].append(job)
    return found


def start(jobs: list[Job]) -> None:
    """Start the jobs of one route. Their results are complete after `pending.finish`."""
    for job, result in zip(jobs, jobs[0].route.run([job.source for job in jobs]), strict=True):
        job.result = result


def _check_stays_finite(route: Route, x: Any) -> None:
    limit = LIMITS.get(route.cast or "")
    if limit is None or LIMITS.get(route.dtype, float("nan")) <= limit:
        return
    largest = route.src.largest(x)
    if largest >= limit and route.narrows_floats:
        raise LeafError(
            f"is {route.dtype}, which {route.dst.name} cannot hold on {route.target}, and its "
            f"value {largest:g} does not fit in {route.cast}. Leave it where it is with skip=, or "
            f'pass dtype="float32" to make that infinite. {route.dst.why_not_held(route.dtype)}'
        )
    if largest >= limit:
        raise LeafError(
            f"has the value {largest:g}, which would not be finite as {route.cast}. "
            "Give it a wider type with a dtype function, or leave it out with skip=."
        )
