"""The transfers of one move, gathered by route and run in bulk."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from mldevices.adaptors.transfer.gpu import pending
from mldevices.adaptors.transfer.mover import Mover
from mldevices.adaptors.transfer.routes import Route, find_route, needs_layout
from mldevices.devices.hardware.places import Target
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
Leaf = TypeVar("Leaf")


class Job(Generic[Leaf]):
    """One array's transfer. Calling it gives the result."""

    __slots__ = ("leaf", "result", "source")

    def __init__(self, source: Any, leaf: Leaf) -> None:
        self.source, self.leaf = source, leaf
        self.result: Any = None

    def __call__(self) -> Any:
        return self.result


class Jobs(Generic[Leaf]):
    """`name` turns a job's leaf into what a message calls the array."""

    def __init__(self, name: Callable[[Leaf], str], strict: bool) -> None:
        self._name, self._strict = name, strict
        self._routes: dict[Any, Route] = {}
        self._jobs: dict[Route, list[Job[Leaf]]] = {}

    def route(self, src: Mover, x: Any, target: Target, dtype: str | None, copy: bool) -> Route:
        key = (src, src.group_of(x), target, dtype, copy, needs_layout(src, x, target))
        route = self._routes.get(key)
        if route is None:
            route = self._routes[key] = find_route(src, x, target, dtype, copy)
        return route

    def add(self, route: Route, x: Any, leaf: Leaf) -> Job[Leaf]:
        job = Job(x, leaf)
        self._jobs.setdefault(route, []).append(job)
        return job

    def all(self) -> list[tuple[Route, list[Job[Leaf]]]]:
        return list(self._jobs.items())

    def by_leaf(self) -> dict[Leaf, list[tuple[Route, Job[Leaf]]]]:
        found: dict[Leaf, list[tuple[Route, Job[Leaf]]]] = {}
        for route, jobs in self._jobs.items():
            for job in jobs:
                found.setdefault(job.leaf, []).append((route, job))
        return found

    def part(self, pairs: list[tuple[Route, Job[Leaf]]]) -> "Jobs[Leaf]":
        """Return some of the jobs, to be run on their own. `check` has seen them."""
        part = Jobs(self._name, strict=False)
        for route, job in pairs:
            part._jobs.setdefault(route, []).append(job)
        return part

    def drop(self, leaves: set[Leaf]) -> None:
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

    def _start_or_explain(self, route: Route, jobs: list[Job[Leaf]]) -> None:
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

    def _explain(self, route: Route, job: Job[Leaf], error: Exception) -> BaseException:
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


def _start(route: Route, jobs: list[Job[Leaf]]) -> None:
    for job, result in zip(jobs, route.run([job.source for job in jobs]), strict=True):
        job.result = result
