"""The races on a GPU. They take any torch device, so that the code can be tried without one."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks import harness, report, workloads
from benchmarks.harness import Race
from benchmarks.helper import to_each
from benchmarks.workloads import digest, each
from mldevices import Device, DeviceError, DeviceIterator, cpu_device, gpu_device

HOME = cpu_device()
Move = Callable[[Any], Any]


def _race(
    dev: Device, work: str, peer: str, target: float | None, *parts: Any, rounds: int = 21
) -> Race:
    """`parts` are our function, the peer's, and the data."""

    def waited(function: Move, x: Any) -> Any:
        result = function(x)
        dev.synchronize()
        return result

    ours, theirs = (partial(waited, function) for function in parts[:2])
    return Race(
        work, peer, target, ours, theirs, lambda: parts[2], digest, once=True, rounds=rounds
    )


def _with_packing(setting: str, move: Move, x: Any) -> Any:
    before = os.environ.get("MLDEVICES_PACKED", "")
    os.environ["MLDEVICES_PACKED"] = setting
    try:
        return move(x)
    finally:
        os.environ["MLDEVICES_PACKED"] = before


def _leaves(count: int = 1000) -> Any:
    return {f"w{i}": workloads.floats(4096) for i in range(count)}


def _small_races(dev: Device, name: str, make: Move, up: Move, down: Move) -> Iterator[Race]:
    """Race whole structures against a call of `up` or `down` for each leaf."""
    for work, data, target in (
        ("1,000 leaves of 16 KiB", _leaves(), 2),
        ("16 leaves of 16 KiB", _leaves(16), None),
        ("STATE", workloads.state(), None),
        ("BATCH", workloads.batch(), 1),
    ):
        host = each(make, data)
        for way, ours, one, x in (("up", dev, up, host), ("down", HOME, down, host | dev)):
            label, peer = (
                f"{name}: {work}, {way}",
                partial(to_each if name == "torch" else each, one),
            )
            yield _race(dev, label, "a call for each leaf", target, ours, peer, x)
            if "leaves" in work:  # The setting that is not the library's default.
                setting, how = ("0", "not packed") if name == "torch" else ("1", "packed")
                other = partial(_with_packing, setting, ours)
                yield _race(dev, f"{label}, {how}", "the same", None, other, peer, x)


def torch_races(dev: Device) -> Iterator[Race]:
    gpu = dev.native("torch")
    up, down = (lambda x: x.to(gpu)), torch.Tensor.cpu
    yield from _small_races(dev, "torch", torch.tensor, up, down)
    if importlib.util.find_spec("tensordict"):
        host = each(torch.tensor, _leaves())
        for way, ours, device, x in (("up", dev, gpu, host), ("down", HOME, "cpu", host | dev)):
            ready = importlib.import_module("tensordict").TensorDict(x)
            work = f"torch: 1,000 leaves of 16 KiB, {way}"
            yield _race(dev, work, "TensorDict", 1, ours, lambda _, r=ready, d=device: r.to(d), x)
    big = torch.from_numpy(workloads.big())
    yield _race(dev, "torch: BIG, pageable, up", "`.to`", 0.9, dev, up, big)
    if gpu.type == "cuda":
        yield _race(dev, "torch: BIG, pinned, up", "`.to`", 0.9, dev, up, big.pin_memory())
    yield _race(dev, "torch: BIG, down", "`.cpu`", None, HOME, down, up(big))
    yield from loop_races(dev)


def _convolutions() -> tuple[Any, tuple[int, ...]]:
    """A step that keeps the GPU busy, on batches of 24 MiB."""
    layers = [nn.Conv2d(3, 128, 3, stride=2), *(nn.Conv2d(128, 128, 3) for _ in range(4))]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)]
    return nn.Sequential(*layers, *head), (128, 3, 128, 128)


def _perceptron() -> tuple[Any, tuple[int, ...]]:
    """A step whose time is Python's, on batches of 196 KiB."""
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)), (64, 784)


def _train(model: Any, optimizer: Any, batches: Any) -> Any:
    losses = []
    for x, y in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def _loop_races(
    dev: Device, name: str, step: Move, data: Any, send: Callable[[Any, bool], Any], is_small: bool
) -> Iterator[Race]:
    """Race piped loaders against the loops that users write around `send(array, non_blocking)`."""

    def plain(non_blocking: bool, batches: Any) -> Any:
        return step((send(x, non_blocking), send(y, non_blocking)) for x, y in batches)

    def piped(device: Device, prefetch: int, batches: Any) -> Any:
        return step(DeviceIterator(device, batches, prefetch))

    eager = dev.with_options(non_blocking=True)
    # Only a small batch is raced against a blocking loop by default. The others must beat the best.
    for label, device, prefetch, non_blocking, target in (
        ("by default", dev, 0, not is_small, 1 if is_small else 1.1),
        ("`non_blocking=True`", eager, 0, True, 0.97 if is_small else 1.1),
        ("`prefetch=2`", dev, 2, True, None),
    ):
        peer = "a non-blocking loop" if non_blocking else "a blocking loop"
        ours, theirs = partial(piped, device, prefetch), partial(plain, non_blocking)
        yield _race(dev, f"{name}, {label}", peer, target, ours, theirs, data, rounds=11)


def loop_races(dev: Device, library: str = "torch") -> Iterator[Race]:
    """torch trains in either case. It takes CuPy's batches through DLPack, on both sides."""
    gpu = dev.native("torch")
    for name, build, steps in (("CONV", _convolutions, 12), ("MLP", _perceptron, 100)):
        model, shape = build()
        # With no rate the weights stay, so that both sides can be held to the same losses.
        train = partial(_train, model.to(gpu), torch.optim.SGD(model.parameters(), lr=0))
        batches = [(torch.rand(shape), torch.randint(10, shape[:1])) for _ in range(steps)]
        pinned = [(x.pin_memory(), y.pin_memory()) for x, y in batches if gpu.type == "cuda"]
        for memory, data in (("pageable", batches), ("pinned", _Pinned(pinned) or batches)):
            work, is_small = f"{library}: {name} loop, {memory}", name == "MLP"
            if library == "torch":
                yield from _loop_races(dev, work, train, data, partial(_to, gpu), is_small)
            else:
                arrays = type(data)((x.numpy(), y.numpy()) for x, y in data)
                yield from _loop_races(dev, work, partial(_lent, train), arrays, _asarray, is_small)


class _Pinned(list[Any]):
    """Batches as a `DataLoader` with ``pin_memory=True`` gives them."""

    pin_memory = True


def _to(gpu: Any, x: Any, non_blocking: bool) -> Any:
    return x.to(gpu, non_blocking=non_blocking)


def _asarray(x: Any, non_blocking: bool) -> Any:
    import cupy

    return cupy.asarray(x, blocking=not non_blocking)


def _lent(train: Move, batches: Any) -> Any:
    return train(tuple(map(torch.from_dlpack, batch)) for batch in batches)


def cupy_races(dev: Device) -> Iterator[Race]:
    import cupy
    import cupyx

    yield from _small_races(dev, "CuPy", lambda x: x, cupy.asarray, cupy.asnumpy)
    big = workloads.big()
    pinned = cupyx.empty_like_pinned(big)
    pinned[...] = big
    yield _race(dev, "CuPy: BIG, pageable, up", "`asarray`", 0.9, dev, cupy.asarray, big)
    yield _race(dev, "CuPy: BIG, pinned, up", "`asarray`", 0.9, dev, cupy.asarray, pinned)
    yield _race(dev, "CuPy: BIG, down", "`asnumpy`", None, HOME, cupy.asnumpy, big | dev)
    if torch.cuda.is_available():
        yield from loop_races(dev, "CuPy")


def main() -> None:
    print(report.RACE_HEADER)
    for library, races in (("torch", torch_races), ("cupy", cupy_races)):
        try:
            dev = gpu_device(library=library, force=True)
        except DeviceError:
            print(f"| {library} reaches no GPU | | | | | |")
            continue
        for race in races(dev):
            print(report.line(harness.run(race)), flush=True)


if __name__ == "__main__":
    main()
