"""Arrays that share memory are sent once, and share it again on arrival."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from mldevices.adaptors.transfer.host import Layout, extent, is_broadcast, is_dense
from mldevices.adaptors.transfer.mover import Mover, Views

_NO_VIEWS = Views()


def of(mover: Mover) -> Views:
    return mover if isinstance(mover, Views) else _NO_VIEWS


class _Derived(NamedTuple):
    """How to get one array from the result for another."""

    base: int
    # A window into the base; or None for all of it, as it is or `transposed`.
    window: Layout | None = None
    transposed: bool = False


def transfer_shared(
    xs: list[Any], source: Mover, result: Mover, send: Callable[[list[Any]], list[Any]]
) -> list[Any]:
    src, dst = of(source), of(result)
    derived = _find_derived(xs, src, dst)
    sent = [i for i in range(len(xs)) if i not in derived]
    results = dict(zip(sent, send([xs[i] for i in sent]), strict=True))
    for i, how in derived.items():
        base = results[how.base]
        # A window is only right if the library has kept the order of the base's elements.
        if how.window and _steps(src.layout(xs[how.base])) != _steps(dst.layout(base)):
            (results[i],) = send([xs[i]])
        else:
            results[i] = _derive(base, how, dst)
    return [results[i] for i in range(len(xs))]


def derived(xs: list[Any], source: Mover, result: Mover) -> set[int]:
    """Return the indices of the arrays that would arrive as views of others."""
    return set(_find_derived(xs, of(source), of(result)))


def _steps(layout: Layout | None) -> list[int] | None:
    if layout is None:
        return None
    return [step // layout.itemsize for step, n in zip(layout.strides, layout.shape) if n > 1]


def _find_derived(xs: list[Any], src: Views, dst: Views) -> dict[int, _Derived]:
    layouts = list(map(src.layout, xs))
    users = Counter(layout.storage for layout in layouts if layout)
    spans = []
    for i, layout in enumerate(layouts):
        if layout and users[layout.storage] > 1 and layout.itemsize and 0 not in layout.shape:
            low, high = extent(layout)
            gapped = not is_dense(layout.shape, layout.strides, layout.itemsize)
            spans.append((layout.storage, low, -high, gapped, i, layout))
    derived: dict[int, _Derived] = {}
    sent: dict[Layout, int] = {}
    # The dense arrays that reach furthest so far: their indices, their storage and their extent.
    covers: list[int] = []
    storage, start, end = None, 0, 0
    for _, low, minus_high, gapped, i, layout in sorted(spans):
        inside = layout.storage == storage and -minus_high <= end
        window = layout._replace(address=layout.address - start)
        flipped = layout._replace(shape=layout.shape[::-1], strides=layout.strides[::-1])
        ways = []
        if layout in sent:
            ways = [_Derived(sent[layout])]
        elif inside and _is_expressible(window, dst):
            ways = [_Derived(cover, window) for cover in covers]
        elif flipped in sent and dst is not _NO_VIEWS and dst.transposes:
            ways = [_Derived(sent[flipped], transposed=True)]
        how = next((how for how in ways if src.may_derive(xs[i], xs[how.base])), None)
        if how:
            derived[i] = how
            continue
        sent[layout] = i
        widest = not inside or (low, -minus_high) == (start, end)
        if widest and not gapped and dst.can_view(layout, 0):
            covers = [i, *covers[-1:]] if inside else [i]  # The latest, and the first.
            storage, start, end = layout.storage, low, -minus_high
    return derived


def _is_expressible(window: Layout, dst: Views) -> bool:
    whole = all(n % window.itemsize == 0 for n in (window.address, *window.strides))
    broadcast = is_broadcast(window.shape, window.strides)
    return whole and not broadcast and dst.can_view(window, window.address)


def _derive(base: Any, how: _Derived, dst: Views) -> Any:
    window = how.window
    if window is None:
        whole = dst.layout(base)
        if whole is None:  # Arrays of this library are values, so one can stand for both.
            return base
        order = slice(None, None, -1 if how.transposed else 1)
        window = Layout(0, 0, whole.shape[order], whole.strides[order], whole.itemsize)
    strides = tuple(step // window.itemsize for step in window.strides)
    return dst.view(base, window.shape, strides, window.address // window.itemsize)
