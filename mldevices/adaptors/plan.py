"""Step two of a move: gather the transfers by route, and run each route in bulk."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from mldevices.adaptors import host, pending
from mldevices.adaptors.collect import Visit
from mldevices.adaptors.kinds import Leaf, Request, Result
from mldevices.adaptors.mover import Mover
from mldevices.adaptors.paths import format_path
from mldevices.adaptors.registry import kind_of
from mldevices.adaptors.routes import Route, find_route
from mldevices.adaptors.wrappers import RawArray
from mldevices.devices.named import cpu_device
from mldevices.devices.values import Device
from mldevices.errors import DeviceError, summarize, warn

HOME = Request(cpu_device(library="numpy"))


class Edit(NamedTuple):
    """A change in place. `undo` is safe whether `do` ran wholly, partly or not at all."""

    do: Callable[[], Any]
    undo: Callable[[], Any]
    visit: Visit


class _Job:
    __slots__ = ("result", "source", "visit")

    def __init__(self, source: Any, visit: Visit) -> None:
        self.source, self.visit = source, visit
        self.result: Any = None

    def __call__(self) -> Any:
        return self.result


def variant(dev: Device, library: str | None = None, bridge: str | None = None) -> Device:
    """Return `dev` with its arrays forced into `library`, or NumPy's offered to `bridge`."""
    key = ("variant", library, bridge)
    if (found := dev._memo.get(key)) is None:
        adaptor = replace(dev.adaptor, library=library or dev.adaptor.library)
        found = dev._memo[key] = replace(dev, adaptor=adaptor, _bridge=bridge or dev._bridge)
    return found


class Plan:
    """The transfers and edits of one move."""

    def __init__(self) -> None:
        # The leaf that is being planned.
        self.visit: Visit
        self.edits: list[Edit] = []
        # Edits to results that depend on the other edits.
        self.last_edits: list[Edit] = []
        self._routes: dict[Any, Route] = {}
        self._jobs: dict[Route, list[_Job]] = {}

    def route(self, mover: Mover, x: Any, request: Request) -> Route:
        (signature,) = mover.signatures([x])
        key = (mover, signature, id(request.dev), request.dtype, request.copy)
        if (route := self._routes.get(key)) is None:
            route = self._routes[key] = find_route(mover, x, signature, request)
        return route

    def add_dense(self, mover: Mover, x: Any, request: Request) -> Result | None:
        route = self.route(mover, x, request)
        if route.idle:
            return None
        if route.as_bytes:
            return self._add_bytes(route, x, request)
        job = _Job(x, self.visit)
        self._jobs.setdefault(route, []).append(job)
        return job

    def _add_bytes(self, route: Route, x: Any, request: Request) -> Result:
        array, dtype = route.src.to_bytes(x)
        (plain,) = route.src.export([array], route.leaving)
        data = host.as_bytes(plain).reshape(*x.shape, -1 if x.size else plain.itemsize)
        moved = self.add(data, request._replace(dev=variant(request.dev, route.dst.name)))
        return lambda: RawArray(moved(), dtype)

    def add(self, x: Any, request: Request) -> Result:
        """Plan one part of a larger leaf."""
        kind = kind_of(type(x))
        kind = kind.refine(x) if isinstance(kind, Leaf) else kind
        return (isinstance(kind, Leaf) and kind.plan(x, request, self)) or (lambda: x)

    def fetch(self, arrays: list[Any]) -> list[Any]:
        """Return `arrays` in NumPy at once, for a leaf that must be reshaped on the host."""
        side = Plan()
        side.visit = self.visit
        results = [side.add(x, HOME) for x in arrays]
        for route, jobs in side._jobs.items():
            _store(jobs, route.run([job.source for job in jobs]))
        pending.finish()
        return [result() for result in results]

    def run(self) -> None:
        for route, jobs in self._jobs.items():
            _start(route, jobs)
        try:
            pending.finish()
        except Exception as error:  # A GPU reports earlier kernels' faults to whoever waits.
            raise _explain(route, jobs[0], error)
        self._warn_of_narrowing()

    def _warn_of_narrowing(self) -> None:
        for route, jobs in self._jobs.items():
            if route.warns:
                advice = route.dst.why_not_held(route.dtype)
                warn(
                    f"{format_path(jobs[0].visit.path())} is {route.dtype}, which {route.dst.name} "
                    f"cannot hold on {route.dev}, so it and any like it become {route.cast}. "
                    f'Pass dtype="float32" to say so, or dtype="preserve" to refuse. {advice}'
                )
                return

    def release(self) -> None:
        """Drop all that was transferred, so that a traceback doesn't keep it on the device."""
        pending.abandon()
        for jobs in self._jobs.values():
            for job in jobs:
                job.result = None
        self.edits.clear()
        self.last_edits.clear()


def _start(route: Route, jobs: list[_Job]) -> None:
    try:
        return _store(jobs, route.run([job.source for job in jobs]))
    except Exception as error:
        if len(jobs) == 1:
            raise _explain(route, jobs[0], error)
    # One at a time, to learn which leaf fails. If none does, memory was only tight.
    for job in jobs:
        try:
            pending.finish()
            _store([job], route.run([job.source]))
        except Exception as error:
            raise _explain(route, job, error)


def _store(jobs: list[_Job], results: list[Any]) -> None:
    for job, result in zip(jobs, results, strict=True):
        job.result = result


def _explain(route: Route, job: _Job, error: Exception) -> BaseException:
    traceback.clear_frames(error.__traceback__)  # They hold the buffers of the failed attempt.
    if isinstance(error, DeviceError):
        return job.visit.blame(error)
    _, shape, nbytes = route.src.summary(job.source)
    if route.cast and (dtype := host.numpy_dtype(route.cast)):
        nbytes = math.prod(shape) * dtype.itemsize
    text = summarize(error)
    signs = ("memory", "alloc", "resource", "buffer_size")
    if any(sign in text.lower() for sign in signs):
        problem = (
            f"needs {nbytes} bytes, and {route.dev} is out of memory ({text}). Nothing was moved. "
            'Free memory there, move less at once, or pass a smaller dtype such as "float16".'
        )
    else:
        problem = (
            f"({route.dtype}, shape {shape}) could not be moved to {route.dev} with "
            f"{route.dst.name}: {text}. Convert it first, or leave it where it is with skip=."
        )
    return job.visit.fault(problem, error)
