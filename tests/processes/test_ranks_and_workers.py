"""Real processes, on loopback."""

import os
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import ROOT, device_or_skip, need, python, ranks, succeed
from support.ranks import free_port


def torchrun(script):
    need("torch"), device_or_skip("pyopencl@opencl:1")
    return sorted(line for line in ranks.torchrun(script).splitlines() if "opencl:" in line)


@pytest.mark.slow
def test_one_script_runs_on_the_cpu_on_opencl_and_under_torchrun(opencl):
    script, fit = ROOT / "examples" / "train_anywhere.py", "slope 3.0, intercept -1.0"
    assert succeed(sys.executable, script).endswith(f": {fit}\n")
    Path("mldevices.toml").write_text('backend = "opencl"')
    assert succeed(sys.executable, script) == f"rank 0 on opencl:0: {fit}\n"
    assert torchrun(script) == [f"rank {i} on opencl:{i}: {fit}" for i in range(2)]


@pytest.mark.slow
def test_distributed_data_parallel():
    code = """
        import gc, mldevices as md, torch, torch.distributed as dist
        from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

        dist.init_process_group("gloo")
        own = md.local_device(backend="opencl", library="pyopencl")
        host = md.cpu_device(library="torch")
        x = torch.linspace(-1, 1, 32)[:, None]
        data = TensorDataset(x, 2 * x)
        loader = DataLoader(data, 4, sampler=DistributedSampler(data)) | own
        torch.manual_seed(dist.get_rank())
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)) | host
        optimizer = torch.optim.SGD(model.parameters(), 0.3)
        for epoch in range(10):
            loader.sampler.set_epoch(epoch)
            for batch in loader:
                assert md.get_device(batch) == own
                inputs, targets = batch | host  # torch itself has no OpenCL backend.
                optimizer.zero_grad()
                (model(inputs) - targets).square().mean().backward()
                optimizer.step()
        print(f"{own} {model.module.weight.item()!r}\\n", end="", flush=True)
        # gloo can abort at exit if a peer has gone, or if the model still holds its threads.
        del model, optimizer
        gc.collect()
        dist.barrier()
        dist.destroy_process_group()
    """
    Path("ddp.py").write_text(textwrap.dedent(code))
    (first, weight), (second, other_weight) = (line.split() for line in torchrun("ddp.py"))
    assert (first, second) == ("opencl:0", "opencl:1")
    assert weight == other_weight
    assert abs(float(weight) - 2) < 0.01


@pytest.mark.slow
def test_two_jax_processes_each_supply_their_part():
    need("jax")
    code = """
        import sys, jax, numpy as np, pytest, mldevices as md
        rank, address = int(sys.argv[1]), sys.argv[2]
        jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
        assert md.local_device().native("jax") == jax.local_devices()[0]

        mesh = jax.sharding.Mesh(jax.devices(), "data")
        split, whole = (jax.sharding.NamedSharding(mesh, jax.P(*s)) for s in (["data"], []))
        dev = md.xla_device(lambda path, leaf: split if leaf.ndim else whole)
        part = np.arange(4, dtype="float32") + 4 * rank
        (batch,) = iter([{"x": part, "j": jax.numpy.asarray(part), "n": np.array(2)}]) | dev
        assert batch["x"].shape == batch["j"].shape == (8,)
        assert md.get_device(batch["x"]) == md.xla_device(split)
        home = md.cpu_device(library="numpy")
        with pytest.raises(md.DeviceError, match="several processes"):
            batch | home
        with pytest.raises(md.DeviceError, match=r"x\\['odd'\\] .* does not divide"):
            {"odd": part[:3]} | dev
        total = (batch["x"] * batch["n"]).sum()
        print((batch["j"] | md.xla_device(whole) | home).tolist(), total | home)
    """
    Path("ranks.py").write_text(textwrap.dedent(code))
    address = f"127.0.0.1:{free_port()}"
    # gRPC would send even loopback traffic to a configured proxy.
    env = {name: "" for name in os.environ if name.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    with ThreadPoolExecutor(2) as pool:
        outputs = pool.map(
            lambda r: succeed(sys.executable, "ranks.py", r, address, env=env), (0, 1)
        )
    assert [out.splitlines()[-1] for out in outputs] == [f"{list(map(float, range(8)))} 56.0"] * 2


@pytest.mark.slow
def test_spawned_workers_use_a_device_and_forked_ones_get_an_error(opencl):
    need("jax")
    printed = python("""
        import multiprocessing, mldevices as md, numpy as np

        def work(dev):
            try:
                return (np.ones(2**20) | dev | md.cpu_device(library="numpy")).dtype.name
            except md.DeviceError as error:
                return "spawn" in str(error) and "error"

        if __name__ == "__main__":
            md.gpu_device(quiet=True)
            devices = [md.as_device(spec, dtype="float16") for spec in ("cpu", "opencl", "xla")]
            for method in ("spawn", "fork"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(*pool.map_async(work, devices).get(100))
    """)
    assert printed == "float16 float16 float16\nfloat16 error error\n"


FORKED = """
    import os, signal, warnings, numpy as np
    warnings.simplefilter("ignore")
    {start}
    for i in range(2):
        if not os.fork():
            signal.alarm(60)
            import mldevices as md
            try:
                half = md.cpu_device(dtype=["float16", "bfloat16"][i], library="{library}")
                print((x | half | md.cpu_device(library="numpy"))[0], flush=True)
            except md.DeviceError as error:
                print("spawn" in str(error) and "told", flush=True)
            os._exit(0)
        os.wait()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "start", "printed"),
    [
        ("jax", "import jax; x = jax.numpy.ones(2**20).block_until_ready()", "told told"),
        ("jax", "import jax; jax.devices(); x = np.ones(2**20)", "told told"),
        ("jax", "import jax; jax.devices(); x = np.ones(2)", "1.0 1"),
        ("jax", "import jax; x = np.ones(2**20)", "1.0 1"),
        ("mlx", "import mlx.core as mx; x = mx.ones(2**20) * 1; mx.eval(x)", "1.0 1"),
    ],
)
def test_a_child_never_waits_for_its_parents_threads(library, start, printed):
    need(library)
    assert python(FORKED.format(library=library, start=start)).split() == printed.split()


@pytest.mark.slow
@pytest.mark.parametrize("work", ["prefetch", "chunks"])
def test_a_signal_handler_that_c_installed_is_kept(work):
    need("torch")
    python(f"""
        import faulthandler, signal, tempfile, numpy as np, mldevices as md
        calls, log = [], tempfile.TemporaryFile()
        signal.signal(signal.SIGTERM, lambda *_: calls.append(1))
        faulthandler.register(signal.SIGTERM, log, chain=True)
        if {work!r} == "prefetch":
            list(md.DeviceIterator("cpu", [np.ones(1)], prefetch=1))
        else:
            import torch
            torch.nn.Linear(4096, 4096) | md.cpu_device(dtype="float64")
        signal.raise_signal(signal.SIGTERM)
        log.seek(0)
        assert calls == [1] and b"script.py" in log.read()
    """)
