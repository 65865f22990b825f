"""Sparse data there and back, beside the same work by hand, and what varying batches keep."""

import gc
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import psutil
import scipy.sparse as sp
import torch
from jax.experimental.sparse import BCOO, BCSR

from benchmarks.harness import Figure, Race, figure
from mldevices import cpu_device, xla_device

_TARGET = 0.33


def _matrix(entries: int, layout: str) -> Any:
    side = 100 * int(entries**0.5)
    return sp.random_array((side, side), density=1e-4, format=layout, dtype="float32", rng=entries)


def _digest(m: Any) -> Any:
    return m.format, m.shape, m.data.tobytes(), m.tocsr().indices.tobytes()


def _through_jax(m: Any) -> Any:
    device = jax.devices()[-1]
    if m.format == "csr":
        there = BCSR(jax.device_put((m.data, m.indices, m.indptr), device), shape=m.shape)
        parts = (there.data, there.indices, there.indptr)
        return sp.csr_array(tuple(map(np.array, parts)), shape=m.shape)
    coo = m.tocoo()
    there = BCOO(jax.device_put((coo.data, np.stack(coo.coords, 1)), device), shape=m.shape)
    back = sp.coo_array((np.array(there.data), np.array(there.indices).T), shape=m.shape)
    return back.asformat(m.format)


def _through_torch(m: Any) -> Any:
    parts = map(torch.from_numpy, (m.indptr, m.indices, m.data))
    there = torch.sparse_csr_tensor(*parts, m.shape, check_invariants=True)
    back = (there.values(), there.col_indices(), there.crow_indices())
    return sp.csr_array(tuple(x.numpy() for x in back), shape=m.shape)


def races() -> Iterator[Race]:
    home = cpu_device(library="numpy")
    ways = {
        "JAX": (xla_device(jax.devices()[-1]), _through_jax, ("csr", "csc", "coo")),
        "torch": (cpu_device(library="torch"), _through_torch, ("csr",)),
    }
    for library, (dev, by_hand, layouts) in ways.items():
        for layout in layouts:
            m = _matrix(3_000_000, layout)
            yield Race(
                f"{layout.upper()} of 3 million entries, to {library} and back",
                "SciPy, " + ("jax.device_put" if library == "JAX" else "sparse_csr_tensor"),
                _TARGET,
                lambda x, dev=dev: x | dev | home,
                by_hand,
                lambda m=m: m,
                _digest,
                once=True,
                rounds=15,
            )
    sizes = iter(range(100, 10**6))
    varying = partial(sp.random_array, (1000, 100), format="csr", dtype="float32", rng=0)
    yield Race(
        "A small CSR of a new nnz, to JAX and back",
        "SciPy, jax.device_put",
        _TARGET,
        lambda x: x | ways["JAX"][0] | home,
        _through_jax,
        lambda: varying(density=(next(sizes) // 2) / 1e5),
        _digest,
        once=True,
    )


def figures() -> Iterator[Figure]:
    home = cpu_device(library="numpy")
    for library, dev in (("JAX", xla_device(1)), ("torch", cpu_device(library="torch"))):
        resident = []
        for counts in (range(1, 100), range(100, 1100)):
            for count in counts:
                sp.random_array((1000, 100), density=count / 1e5, dtype="float32") | dev | home
            gc.collect()
            resident.append(psutil.Process().memory_info().rss / 2**20)
        what = f"1,000 sparse batches of varying nnz, to {library} and back: memory kept"
        yield figure(what, resident[1] - resident[0], "MiB", 4)
