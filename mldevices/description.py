"""A table of what a structure holds, and of what a move would do to it."""

import html
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mldevices.adaptors import attributes, overrides
from mldevices.adaptors.arrays import Array
from mldevices.adaptors.plan import Plan, by_route
from mldevices.adaptors.planner import Inputs, Planner
from mldevices.adaptors.transfer import views
from mldevices.adaptors.transfer.routes import Route
from mldevices.adaptors.walk.graph import LONG, Graph, Visit
from mldevices.adaptors.walk.kinds import ATOMS, GENERATOR, LOADER, NUMBER, RUNTIME, Custom, Inert
from mldevices.adaptors.walk.registry import may_be_loader
from mldevices.devices.places import HOST, Place
from mldevices.devices.selection import as_device
from mldevices.devices.values import Device
from mldevices.errors import DeviceError, format_bytes, format_table, printable, quote


class Step(NamedTuple):
    """What a move would do to one leaf, and the bytes that it would need on the device."""

    path: str
    action: str
    bytes: int


def steps(x: object, dev: Device) -> list[Step]:
    planner, plan = Planner(x, Inputs(dev)), Plan(dry=True)
    graph, actions = planner.graph, {}
    for visit in graph.leaves:
        if isinstance(visit.kind, Custom):
            actions[visit] = "moved by its registered function"
        elif isinstance(visit.kind, Array) or visit.kind is NUMBER:
            try:
                planner.plan_leaves(plan, [visit])
            except DeviceError as error:
                actions[visit] = f"fails: {str(error).removeprefix(visit.name()).lstrip(': ')}"
            else:
                actions[visit] = (
                    ""
                    if planner.target_of(visit).dev
                    else visit.constraint.why_on_host or "skipped"
                )
    sizes: dict[Visit, int] = {}
    theirs = graph.below(overrides.find(graph))
    for route, jobs in by_route(plan.jobs).items():
        sources = [job.source for job in jobs]
        shared = views.derived(sources, route.src, route.dst)
        for i, job in enumerate(jobs):
            size = 0 if i in shared else _bytes(route, job.source)
            sizes[job.visit] = sizes.get(job.visit, 0) + size
            if not actions[job.visit]:
                caveat = ", unless its module decides otherwise" if job.visit in theirs else ""
                actions[job.visit] = (_action(route) or "copy") + caveat
    actions.update((visit, "make anew") for visit in plan.results if not actions[visit])
    found = []
    for visit, action in actions.items():
        pattern = planner.pattern_for(visit)
        reason = "" if pattern is None else f", by the pattern {quote(pattern)}"
        found.append(Step(visit.name(), (action or "nothing") + reason, sizes.get(visit, 0)))
    found += [Step(visit.name(), "pipe its batches", 0) for visit in planner.loaders()]
    try:
        attributes.add_to(plan, planner, [])
    except DeviceError as error:
        found.append(Step("x", f"fails: {error}", 0))
    return found


def _action(route: Route) -> str:
    parts = (
        route.leaving and f"move to {route.target.place}",
        route.src is not route.dst and f"convert to {route.dst.name}",
        route.cast and f"cast to {route.cast}",
        route.changes_layout
        and route.target.memory_format
        and f"make {route.target.memory_format}",
    )
    return ", ".join(part for part in parts if part)


def _bytes(route: Route, x: object) -> int:
    shares = route.target.place == HOST and route.src.wraps_numpy and route.dst.wraps_numpy
    changes = route.cast or route.leaving or route.copy or route.changes_layout
    return 0 if shares and not changes else route.size(x)


_HEADER = ("path", "library", "device", "dtype", "shape", "bytes")
_LEFT_HEADER = ("left alone", "type", "why")


class Row(NamedTuple):
    """One array."""

    path: str
    library: str
    device: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int


class LeftAlone(NamedTuple):
    """One thing that a move doesn't touch."""

    path: str
    type: str
    why: str


@dataclass(frozen=True, repr=False)
class Description:
    """What `describe` found: ``rows`` for the arrays, ``left_alone``, and ``totals``.

    Given a device, it also has ``steps``, what a move would do to each leaf, and ``needed``.
    """

    rows: tuple[Row, ...]
    left_alone: tuple[LeftAlone, ...]
    steps: tuple[Step, ...] = ()

    @property
    def totals(self) -> dict[str, int]:
        """The bytes on each device. An array with several paths counts once."""
        totals: dict[str, int] = {}
        for row in self.rows:
            totals[row.device] = totals.get(row.device, 0) + row.bytes
        return totals

    @property
    def needed(self) -> int:
        """The bytes that the move would allocate. Memory that arrays share counts once."""
        return sum(step.bytes for step in self.steps)

    def _tables(self) -> Iterator[list[tuple[str, ...]]]:
        if self.rows:
            yield [
                _HEADER,
                *(tuple(map(str, row._replace(device=_brief(row.device)))) for row in self.rows),
            ]
            totals = self.totals.items()
            yield [
                ("device", "total", "bytes"),
                *((_brief(d), format_bytes(n), str(n)) for d, n in totals),
            ]
        else:
            yield [("no arrays",)]
        if self.left_alone:
            yield [_LEFT_HEADER, *self.left_alone]
        if self.steps:
            total = ("total", format_bytes(self.needed), str(self.needed))
            yield [
                ("leaf", "a move would", "bytes needed"),
                *(tuple(map(str, s)) for s in self.steps),
                total,
            ]

    def __repr__(self) -> str:
        return "\n\n".join(map(format_table, self._tables()))

    def _repr_html_(self) -> str:
        def line(cells: tuple[str, ...], tag: str) -> str:
            escaped = (html.escape(printable(cell)) for cell in cells)
            return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in escaped) + "</tr>"

        return "\n".join(
            f"<table><thead>{line(header, 'th')}</thead>"
            f"<tbody>{''.join(line(row, 'td') for row in rows)}</tbody></table>"
            for header, *rows in self._tables()
        )


def _brief(spec: str) -> str:
    backend, _, detail = spec.partition(":")
    if backend != "xla" or detail.isdigit():
        return spec
    return f"{Place(backend, 0, detail)}"


def describe(x: object, dev: object = None) -> Description:
    """Return a table of each array in ``x``, and of what a move would leave alone and why.

    With ``dev``, it adds what ``x | dev`` would do to each leaf, and the bytes that it would need.
    It prints in a terminal and renders in a notebook. Nothing is copied.

    >>> import numpy as np
    >>> describe({"image": np.ones((2, 3), "float32"), "name": "cat"})
    path        library  device  dtype    shape   bytes
    x['image']  numpy    cpu     float32  (2, 3)  24
    <BLANKLINE>
    device  total  bytes
    cpu     24 B   24
    <BLANKLINE>
    left alone  type  why
    x['name']   str   text or bytes
    """
    graph = Graph(x, keep=_is_worth_listing)
    entries = [_entry(visit) for visit in graph.leaves]
    for visit in graph.branches:
        children = visit.parts.children
        if len(children) > LONG and not visit.library and ATOMS.issuperset(map(type, children)):
            what = f"{len(children)} strings or numbers"
            entries.append(LeftAlone(visit.name(), type(visit.obj).__name__, what))
    return Description(
        tuple(entry for entry in entries if isinstance(entry, Row)),
        tuple(entry for entry in entries if isinstance(entry, LeftAlone)),
        () if dev is None else tuple(steps(x, as_device(dev))),
    )


def _is_worth_listing(obj: object, kind: Inert, parent: Visit) -> bool:
    """Leave out the settings of a model or a function, which would bury its arrays."""
    inside = parent.library or callable(parent.obj)
    return (
        not inside
        or kind is GENERATOR
        or (kind.may_hold_arrays and kind is not RUNTIME)
        or may_be_loader(type(obj))
    )


def _entry(visit: Visit) -> Row | LeftAlone:
    x, kind, constraint = visit.obj, visit.kind, visit.constraint
    path, name = visit.name(), type(x).__name__
    kind = kind.refine(x) if isinstance(kind, Array) else kind
    if isinstance(kind, Inert) and may_be_loader(type(x)):
        kind = LOADER
    if isinstance(kind, Custom):
        return LeftAlone(path, name, "not entered; the function given to register_leaf moves it")
    if constraint.why_on_host or not isinstance(kind, Array):
        return LeftAlone(path, name, constraint.why_on_host or getattr(kind, "reason", ""))
    try:
        library, place, _ = kind.locate(x)
    except DeviceError as error:
        return LeftAlone(path, name, f"a move would fail: it {error}")
    return Row(path, library, str(place), *kind.summary(x))
