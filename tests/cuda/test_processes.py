"""What a new process finds, and which GPUs it touches."""

import pytest
from support import python

pytestmark = pytest.mark.standin


def script(code, **env):
    return python(f"\n        import cuda_standin{code}", env={"TEST_REQUIRE": "", **env})


def test_a_driver_that_is_too_old_gives_the_cpu_and_says_so():
    printed = script(
        """
        import warnings, torch, mldevices as md
        warnings.showwarning = lambda message, *_: print(message)
        assert torch.cuda.device_count() == 2
        print((torch.ones(1) | md.gpu_device()).device)
        """,
        STANDIN_DRIVER_VERSION="12040",
    )
    assert "torch: the driver is for CUDA 12.4, too old for this build's CUDA 13.0" in printed
    assert printed.endswith("cpu\n")


def test_finding_a_gpu_leaves_cuda_usable_in_a_forked_child():
    script("""
        import os, torch, mldevices as md
        dev = md.gpu_device()
        assert str(dev) == "cuda:0"
        if not os.fork():
            os._exit((torch.ones(1) | dev | md.cpu_device()).item() != 1)
        assert os.wait()[1] == 0
    """)


def test_a_forked_child_of_a_process_that_uses_cuda_is_told_to_spawn():
    printed = script("""
        import os, torch, mldevices as md
        dev, home = md.as_device("cuda:0"), md.cpu_device()
        there = torch.ones(1) | dev
        if os.fork():
            os.wait()
        else:
            eager, half = dev.with_options(non_blocking=True), dev.with_options(dtype="float16")
            for x, to in [(torch.ones(1), to) for to in (dev, eager, half)] + [(there, home)]:
                try:
                    x | to
                except md.DeviceError as error:
                    print(error, flush=True)
            os._exit(0)
    """)
    assert printed.count("'spawn'") == 4


@pytest.mark.parametrize("library", ["torch", "cupy", None])
def test_rank_1_keeps_to_its_own_gpu(library):
    script(
        f"""
        import numpy as np, torch, cupy, mldevices as md
        assert str(md.gpu_device(library={library!r})) == "cuda:0"
        dev = md.local_device(library={library!r})
        assert dev == md.gpu_device(library={library!r}) == md.as_device("cuda:1")
        assert dev == md.as_device("cuda") == md.as_device("gpu")
        assert str(md.gpu_device(0)) == "cuda:0"
        batches = [(np.ones(2**19, "float32"), torch.ones(3))] * 3
        there = list(iter(batches) | dev)
        assert md.get_device(there) == dev
        assert len(list(md.DeviceIterator(md.cpu_device(), there, prefetch=2))) == 3
        dev.synchronize(), dev.empty_cache()
        assert (cuda_standin.has_context(0), cuda_standin.has_context(1)) == (False, True)
        """,
        LOCAL_RANK="1",
    )
