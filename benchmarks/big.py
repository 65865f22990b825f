"""Big models and checkpoints: the time beside each peer's, and the extra memory of both."""

import gc
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import safetensors.torch
import torch

import mldevices as md
from benchmarks.harness import Figure, figure

# By the number of 16 MiB layers: the usual size, whose short runs vary most, and ten times it.
_ROUNDS = {40: 8, 400: 2}
_PEERS = {
    "cast to bfloat16": "Module.to",
    "moved within one memory": "Module.to",
    "safetensors": "load_file, .to",
    "torch's file": "torch.load, .to",
    ".npz": "np.load, .to",
}


def _model(layers: int) -> Any:
    model = torch.nn.ParameterList(torch.empty(2048, 2048) for _ in range(layers))
    for p in model:
        p.data.fill_(0.5)
    return model


def _save(work: str, layers: int, path: str) -> None:
    state = _model(layers).state_dict()
    if work == ".npz":
        with open(path, "wb") as file:
            np.savez(file, **{name: x.numpy() for name, x in state.items()})
    else:
        (torch.save if work == "torch's file" else safetensors.torch.save_file)(state, path)


def _job(work: str, ours: bool, layers: int, path: str) -> tuple[Callable[[], Any], int]:
    """Return the work, and the bytes by which its result alone adds to the memory in use."""
    half = md.cpu_device(dtype="bfloat16", library="torch")
    if _PEERS[work] == "Module.to":
        dev = half if work.startswith("cast") else md.as_device("sim")
        model, to = _model(layers), torch.bfloat16 if dev is half else torch.device(dev)
        return (lambda: model | dev) if ours else (lambda: model.to(to)), 0

    def theirs() -> Any:
        if work == ".npz":
            return {k: torch.from_numpy(x).to(torch.bfloat16) for k, x in np.load(path).items()}
        state = torch.load(path) if work == "torch's file" else safetensors.torch.load_file(path)
        return {name: x.to(torch.bfloat16) for name, x in state.items()}

    return (lambda: md.load(path, half)) if ours else theirs, layers << 23


def peak_of(run: Callable[[], Any]) -> tuple[float, int]:
    """Return the seconds, and the bytes added at the peak with mapped pages aside."""
    process, samples, done = psutil.Process(), [], threading.Event()

    def sample() -> None:
        info = process.memory_info()
        samples.append(info.rss - info.shared)

    def watch() -> None:
        while not done.wait(0.005):
            sample()

    gc.collect(), sample()
    (watcher := threading.Thread(target=watch)).start()
    start, result = time.perf_counter(), run()
    seconds = time.perf_counter() - start
    done.set(), watcher.join(), sample()
    del result
    return seconds, max(samples) - samples[0]


def _measure(work: str, ours: bool, layers: int, path: str) -> tuple[float, float]:
    """Return the seconds, and the extra MiB."""
    _job(work, ours, 1, f"{path}.small")[0]()
    run, kept = _job(work, ours, layers, path)
    seconds, peak = peak_of(run)
    return seconds, (peak - kept) / 2**20


def _apart(*args: Any) -> Any:
    command = [sys.executable, "-m", "benchmarks.big", json.dumps(args)]
    return json.loads(subprocess.check_output(command))


def _round(work: str, layers: int, path: str) -> Any:
    """Return the mean figures of ours and the peer. Each goes first once, which costs a tenth."""
    a, b, c, d = (_apart(work, ours, layers, path) for ours in (True, False, False, True))
    return np.mean([(a, b), (d, c)], axis=0)


def figures() -> Iterator[Figure]:
    for layers, count in _ROUNDS.items():
        for work, peer in _PEERS.items():
            with tempfile.TemporaryDirectory() as folder:
                path, is_file = str(Path(folder, "weights")), peer != "Module.to"
                if is_file:
                    _save(work, layers, path), _save(work, 1, f"{path}.small")
                rounds = [_round(work, layers, path) for _ in range(count)]
            (_, ours), (_, theirs) = np.median(rounds, axis=0)
            what = f"{layers * 16:,} MiB {f'from {work}, as bfloat16' if is_file else work}"
            ratio = float(np.median([mine[0] / peers[0] for mine, peers in rounds]))
            yield figure(f"{what}: time against {peer}", ratio, "x", 1 / 0.9 if is_file else None)
            yield figure(
                f"{what}: extra memory ({peer}: {theirs:.0f} MiB)",
                float(ours),
                "MiB",
                80 if is_file else 64,
            )


if __name__ == "__main__":
    print(json.dumps(_measure(*json.loads(sys.argv[1]))))
