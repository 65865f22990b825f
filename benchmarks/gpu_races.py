"""The races on a GPU. They take any torch device, so that the code can be tried without one."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks import harness, report, workloads
from benchmarks.harness import Race
from benchmarks.workloads import digest, each
from mldevices import Device, DeviceError, cpu_device, gpu_device

HOME = cpu_device()


def _race(dev: Device, work: str, peer: str, target: float | None, *parts: Any) -> Race:
    """`parts` are our function, the peer's, and the data."""

    def waited(function: Any, x: Any) -> Any:
        result = function(x)
        dev.synchronize()
        return result

    ours, theirs = (functools.partial(waited, function) for function in parts[:2])
    return Race(work, peer, target, ours, theirs, lambda: parts[2], digest, once=True, rounds=15)


def _leaves() -> Any:
    return {f"w{i}": workloads.floats(4096) for i in range(1000)}


def torch_races(dev: Device) -> Iterator[Race]:
    gpu, cpu = dev.native("torch"), torch.device("cpu")
    host = each(torch.tensor, _leaves())
    for way, ours, device, data in (("to", dev, gpu, host), ("from", HOME, cpu, host | dev)):
        work = f"torch: 1,000 leaves of 16 KiB {way} {dev}"
        move = functools.partial(each, lambda t, device=device: t.to(device))
        yield _race(dev, work, ".to for each leaf", 3, ours, move, data)
        if importlib.util.find_spec("tensordict"):
            ready = importlib.import_module("tensordict").TensorDict(data)
            yield _race(
                dev, work, "TensorDict", 1, ours, lambda _, r=ready, d=device: r.to(d), data
            )
    big = torch.from_numpy(workloads.big())
    pinned = big.pin_memory() if gpu.type == "cuda" else big
    for label, data in (("pageable", big), ("pinned", pinned)):
        work = f"torch: BIG, {label}, to {dev}"
        yield _race(dev, work, "a pinned copy", 0.9, dev, lambda _: pinned.to(gpu), data)


def cupy_races(dev: Device) -> Iterator[Race]:
    import cupy
    import cupyx

    host, big = _leaves(), workloads.big()
    pinned = cupyx.empty_like_pinned(big)
    pinned[...] = big
    work, up = "CuPy: 1,000 leaves of 16 KiB", functools.partial(each, cupy.asarray)
    yield _race(dev, f"{work} to {dev}", "asarray for each leaf", 3, dev, up, host)
    down = functools.partial(each, cupy.asnumpy)
    yield _race(dev, f"{work} from {dev}", "asnumpy for each leaf", 3, HOME, down, host | dev)
    yield _race(dev, f"CuPy: BIG to {dev}", "a pinned copy", 0.9, dev, lambda _: up(pinned), big)


def main() -> None:
    print(report.RACE_HEADER)
    for library, races in (("torch", torch_races), ("cupy", cupy_races)):
        try:
            dev = gpu_device(library=library, force=True)
        except DeviceError:
            print(f"| {library} reaches no GPU | | | | | |")
            continue
        for race in races(dev):
            print(report.race_line(harness.run(race)), flush=True)


if __name__ == "__main__":
    main()
