"""How the simulated GPU starts, in programs of each sort."""

import sys
from pathlib import Path

import pytest
from support import need, python, run

SIM = {"MLDEVICES_BACKEND": "sim"}


@pytest.mark.slow
def test_it_is_never_chosen_unasked_and_costs_nothing_until_then():
    need("torch")
    python("""
        import sys, torch, mldevices as md, mldevices.testing
        torch.ones(1, requires_grad=True).sum().backward()
        assert md.gpu_device(quiet=True) == md.cpu_device() and md.available_devices()
        assert not hasattr(torch, "sim") and "pytest" not in sys.modules
        torch.ones(1, requires_grad=True, device=md.as_device("sim")).sum().backward()
        md.reset_gpu_device()
        assert md.gpu_device(quiet=True) == md.cpu_device()
    """)


@pytest.mark.slow
def test_a_config_file_asks_for_it_before_torch_is_imported():
    need("torch")
    Path("mldevices.toml").write_text('backend = "sim"')
    python("""
        import mldevices as md
        dev = md.gpu_device()
        import torch
        with torch.autocast(dev.type, torch.float16):
            x = torch.ones(2, 2, device=dev)
            assert (str(x.device), (x @ x).dtype) == ("sim:0", torch.float16)
    """)


@pytest.mark.slow
def test_why_torch_cannot_have_it():
    need("torch")
    code = """
        import torch, mldevices as md
        {}
        try:
            md.as_device("sim")
        except md.DeviceError as error:
            print(error)
    """
    assert "'npu' holds" in python(code.format("torch.utils.rename_privateuse1_backend('npu')"))
    assert "too old" in python(code.format("del torch._C._acc"))


def test_numpy_data():
    code = """
        import pickle, sys, numpy as np, pytest, mldevices as md
        from mldevices.testing import simulate
        with simulate(memory="1KiB") as record:
            dev = md.gpu_device()
            x = np.arange(6.0).reshape(2, 3) | dev
            y = np.concatenate([x, np.sqrt(x * x)]).T[1:, np.array([0, 3])]
            y += 1
            assert md.get_device(y) == dev != md.cpu_device() and float(y.sum()) == 16
            assert (pickle.loads(pickle.dumps(y)) | md.cpu_device()).tolist() == [[2, 5], [3, 6]]
            for bug in (lambda: x + np.ones(3), lambda: np.asarray(x), lambda: np.ones(3)[x > 0]):
                with pytest.raises(TypeError, match="sim:0"):
                    bug()
            with pytest.raises(MemoryError):
                np.tile(x, 99)
        assert record.transfers[0] == (__file__, 6, "to device", 48) and len(record.waits) == 1
        assert not {"torch", "jax"} & set(sys.modules)
    """
    python(code)


@pytest.mark.slow
def test_jax_data(monkeypatch):
    need("jax")
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    code = """
        import jax, numpy as np, pytest, mldevices as md
        dev = md.gpu_device()
        x = np.float32([1, 2]) | dev
        assert md.get_device(jax.grad(lambda x: (x * x).sum())(x)) == dev != md.cpu_device()
        assert md.get_device(x | md.cpu_device() | md.like(x)) == dev
        with pytest.raises(ValueError, match="incompatible devices"):
            x + (x | md.cpu_device())
    """
    python(code, env=SIM)
    late = run(
        sys.executable, "-c", "import jax, mldevices; jax.devices(); mldevices.as_device('sim')"
    )
    assert "JAX_NUM_CPU_DEVICES=2" in late.stderr


@pytest.mark.slow
def test_the_fixture_is_opted_into():
    need("torch")
    Path("test_user.py").write_text("""
import torch, mldevices
def test_mask(device):
    assert mldevices.gpu_device() == device
    torch.ones(2, device=device) + torch.ones(2)
""")
    command = (sys.executable, "-m", "pytest", "-v", "test_user.py")
    assert "fixture 'device' not found" in run(*command).stdout
    Path("conftest.py").write_text('pytest_plugins = ["mldevices.testing"]')
    printed = run(*command).stdout
    assert "test_mask[cpu] PASSED" in printed and "test_mask[sim:0] FAILED" in printed
    assert "opencl" not in printed and "kernels.py" not in printed


@pytest.mark.slow
def test_after_a_block_it_is_no_longer_torchs_accelerator():
    need("transformers")
    python("""
        import torch, transformers as hf, mldevices as md
        from mldevices.testing import simulate
        with simulate():
            kept = torch.ones(1) | md.gpu_device()
            assert torch.accelerator.current_accelerator().type == "sim"
        assert not torch.accelerator.is_available() and (kept | md.like(kept)).item() == 1
        config = hf.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=4)
        data = [{"input_ids": [1, 2], "labels": [1, 2]}] * 2
        arguments = hf.TrainingArguments("out", max_steps=2, report_to=[])
        hf.Trainer(hf.GPT2LMHeadModel(config), arguments, train_dataset=data).train()
        md.as_device("sim")
        assert torch.accelerator.is_available()
    """)


@pytest.mark.slow
def test_the_fixture_in_a_project_of_jaxs(monkeypatch):
    need("jax"), monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    Path("conftest.py").write_text('pytest_plugins = ["mldevices.testing"]')
    Path("test_user.py").write_text("""
import jax, mldevices
def test_sum(device):
    assert mldevices.get_device(jax.numpy.ones(2) | device) == device
""")
    done = run(sys.executable, "-m", "pytest", "-v", "test_user.py")
    assert "test_sum[sim:0] PASSED" in done.stdout and done.returncode == 0
