"""Step two of a move: each leaf says which dense arrays must travel, and how it is made of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from mldevices.adaptors.transfer import host, pending
from mldevices.adaptors.transfer.mover import Mover, OwnDtypes
from mldevices.adaptors.transfer.routes import Route, find_route, needs_layout
from mldevices.adaptors.walk.graph import Visit
from mldevices.adaptors.walk.kinds import Kind, Leaf
from mldevices.adaptors.walk.rebuild import Edit
from mldevices.adaptors.walk.registry import Kinds
from mldevices.devices.places import HOST, Target
from mldevices.errors import DeviceError, LeafError, at, caused, summarize, warn
from mldevices.interrupts import clear_frames, raise_if_interrupt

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


NOTHING_MOVED = " Nothing was moved."
# What the caller knows an array by.
Key = TypeVar("Key")


class Job(Generic[Key]):
    """One array's transfer. Calling it gives the result."""

    __slots__ = ("leaf", "result", "source")

    def __init__(self, source: Any, leaf: Key) -> None:
        self.source, self.leaf = source, leaf
        self.result: Any = None

    def __call__(self) -> Any:
        return self.result


class Jobs(Generic[Key]):
    """`name` turns a job's leaf into what a message calls the array."""

    def __init__(self, name: Callable[[Key], str], strict: bool) -> None:
        self._name, self._strict = name, strict
        self._routes: dict[Any, Route] = {}
        self._jobs: dict[Route, list[Job[Key]]] = {}

    def route(self, src: Mover, x: Any, target: Target, dtype: str | None, copy: bool) -> Route:
        key = (src, src.group_of(x), target, dtype, copy, needs_layout(src, x, target))
        route = self._routes.get(key)
        if route is None:
            route = self._routes[key] = find_route(src, x, target, dtype, copy)
        return route

    def add(self, route: Route, x: Any, leaf: Key) -> Job[Key]:
        job = Job(x, leaf)
        self._jobs.setdefault(route, []).append(job)
        return job

    def all(self) -> list[tuple[Route, list[Job[Key]]]]:
        return list(self._jobs.items())

    def by_leaf(self) -> dict[Key, list[tuple[Route, Job[Key]]]]:
        found: dict[Key, list[tuple[Route, Job[Key]]]] = {}
        for route, jobs in self._jobs.items():
            for job in jobs:
                found.setdefault(job.leaf, []).append((route, job))
        return found

    def part(self, pairs: list[tuple[Route, Job[Key]]]) -> Jobs[Key]:
        """Return some of the jobs, to be run on their own. `check` has seen them."""
        part = Jobs(self._name, strict=False)
        for route, job in pairs:
            part._jobs.setdefault(route, []).append(job)
        return part

    def drop(self, leaves: set[Key]) -> None:
        for key, jobs in list(self._jobs.items()):
            jobs[:] = [job for job in jobs if job.leaf not in leaves]
            if not jobs:
                del self._jobs[key]

    def run_bare(self) -> None:
        """Run all, and leave any error as it is."""
        for route, jobs in self._jobs.items():
            _start(route, jobs)
        pending.finish()

    def check(self) -> None:
        """Raise or warn of what the casts would do, before any is made."""
        for route, jobs in self._jobs.items():
            if self._strict or route.narrows_floats:
                for job in jobs:
                    try:
                        _check_stays_finite(route, job.source)
                    except Exception as error:
                        raise self._explain(route, job, error)
        for route, jobs in self._jobs.items():
            if route.narrows_floats and not route.target.narrows:
                return warn(
                    f"{self._name(jobs[0].leaf)} is {route.dtype}, which {route.dst.name} cannot "
                    f"hold on {route.target}, so it and any like it become {route.cast}. "
                    'Pass dtype="float32" to say so, or dtype="preserve" to refuse. '
                    + route.dst.why_not_held(route.dtype)
                )

    def run(self) -> None:
        for route, jobs in self._jobs.items():
            self._start_or_explain(route, jobs)
        try:
            pending.finish()
        except Exception as error:  # A GPU reports earlier kernels' faults to whoever waits.
            raise self._explain(route, jobs[0], error)

    def release(self) -> None:
        pending.abandon()
        for jobs in self._jobs.values():
            for job in jobs:
                job.result = None

    def _start_or_explain(self, route: Route, jobs: list[Job[Key]]) -> None:
        try:
            return _start(route, jobs)
        except Exception as error:
            raise_if_interrupt(error)
            if len(jobs) == 1:
                raise self._explain(route, jobs[0], error)
        # One at a time, to learn which leaf fails. If none does, memory was only tight.
        for job in jobs:
            try:
                pending.finish()
                _start(route, [job])
            except Exception as error:
                raise self._explain(route, job, error)

    def _explain(self, route: Route, job: Job[Key], error: Exception) -> BaseException:
        raise_if_interrupt(error)
        clear_frames(error)  # They hold the buffers of the failed attempt.
        if isinstance(error, DeviceError):
            return at(self._name(job.leaf), error)
        shape, nbytes = route.src.summary(job.source)[1], route.size(job.source)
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
        return caused(f"{self._name(job.leaf)} {problem}", error)


def _start(route: Route, jobs: list[Job[Key]]) -> None:
    for job, result in zip(jobs, route.run([job.source for job in jobs]), strict=True):
        job.result = result


# Gives a leaf's result, once the transfers have run.
Result = Callable[[], Any]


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


class Plan:
    """The transfers and edits of one move. A `dry` one will not be run, and copies nothing."""

    def __init__(self, strict: bool = False, dry: bool = False) -> None:
        self.dry = dry
        # The leaf that is being planned.
        self.visit: Visit
        self.jobs = Jobs(Visit.name, strict)
        self.edits: list[Edit] = []
        # Edits to results that depend on the other edits.
        self.last_edits: list[Edit] = []
        # What the user is to be told, of the first leaf that it is true of.
        self.warnings: dict[str, Visit] = {}
        # What a library does once in a move, and has done.
        self.done: set[object] = set()
        self._kinds = Kinds()

    def warn_once(self, message: str) -> None:
        self.warnings.setdefault(message, self.visit)

    def check(self) -> None:
        """Give the warnings, and refuse the casts that would lose a value."""
        for message, visit in self.warnings.items():
            warn(f"{visit.name()} {message}")
        self.jobs.check()

    def route(self, mover: Mover, x: Any, request: Request) -> Route:
        return self.jobs.route(mover, x, request.target, request.dtype, request.copy)

    def add(self, x: Any, request: Request) -> Result:
        """Plan one part of a larger leaf."""
        kind = self._kinds[type(x)]
        kind = kind.refine(x) if isinstance(kind, Movable) else kind
        return (isinstance(kind, Movable) and kind.plan(x, request, self)) or (lambda: x)

    def add_dense(self, mover: Mover, x: Any, request: Request) -> Result | None:
        route = self.route(mover, x, request)
        if route.result is not None or self.dry:
            return None if route.idle else self.jobs.add(route, x, self.visit)
        from mldevices.adaptors.wrappers import RawArray  # It is slow to import, and seldom needed.

        words, dtype = (
            (mover.to_words(x), route.dtype) if isinstance(mover, OwnDtypes) else (x, x.dtype)
        )
        (plain,) = mover.export([words], route.leaving)
        data = host.as_bytes(plain).reshape(*x.shape, -1 if x.size else plain.itemsize)
        moved = self.add(data, request.into(route.dst.name))
        return lambda: RawArray(moved(), dtype)

    def fetch(self, arrays: list[Any]) -> list[Any]:
        """Return `arrays` in NumPy at once, for a leaf that must be reshaped on the host."""
        side = Plan()
        side.visit = self.visit
        results = [side.add(x, Request(Target(HOST, library="numpy"))) for x in arrays]
        side.jobs.run_bare()
        return [result() for result in results]

    def release(self) -> None:
        """Drop all that was transferred, so that a traceback doesn't keep it on the device."""
        self.jobs.release()
        self.edits.clear()
        self.last_edits.clear()
