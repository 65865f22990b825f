"""What a program finds on a Mac: `torch.mps`, its variables, its workers, and no CUDA."""

import copy
import io
import multiprocessing
import platform

import pytest
import torch
from support import python


def test_there_is_metal_and_no_cuda():
    mps = torch.backends.mps
    assert mps.is_built() and mps.is_available() and mps.is_macos_or_newer(14, 0)
    assert (mps.get_name(), mps.get_core_count(), torch.mps.device_count()) == ("Apple M2", 10, 1)
    assert torch.accelerator.current_accelerator().type == "mps" and platform.processor() == "arm"
    assert not (torch.cuda.is_available() or torch.cuda.device_count() or torch.version.cuda)
    assert not (torch.backends.cudnn.is_available() or torch.distributed.is_nccl_available())
    with pytest.raises(AssertionError, match="Torch not compiled with CUDA enabled"):
        torch.ones(1).cuda()
    absent = "current_device set_device mem_get_info memory_allocated get_device_name".split()
    assert [name for name in absent if hasattr(torch.mps, name)] == []
    with pytest.raises(NotImplementedError, match="Simulated Metal has no shaders"):
        torch.mps.compile_shader("")


def test_memory_is_counted_and_limited():
    before = torch.mps.current_allocated_memory()
    x = torch.empty(1 << 18, device="mps")
    assert torch.mps.current_allocated_memory() - before == x.nbytes
    assert torch.mps.driver_allocated_memory() >= x.nbytes
    assert torch.mps.recommended_max_memory() == 1 << 30
    try:
        with pytest.raises(RuntimeError, match=r"^MPS backend out of memory \(MPS alloc") as caught:
            torch.empty(1 << 29, device="mps")
        assert caught.type is RuntimeError
        torch.mps.set_per_process_memory_fraction(0.0)
        torch.empty(1 << 29, device="mps")
        with pytest.raises(RuntimeError, match=r"^Invalid buffer size: 4096\.00 GiB"):
            torch.empty(1 << 40, device="mps")
    finally:
        torch.mps.set_per_process_memory_fraction(1.0)


def test_generators():
    torch.manual_seed(1)
    state, first = torch.mps.get_rng_state(), torch.rand(4, device="mps")
    assert len(state) == 44 and not first.cpu().equal(torch.rand(4))
    torch.mps.set_rng_state(state)
    own = torch.Generator("mps").manual_seed(1)
    assert torch.rand(4, device="mps").equal(first)
    assert torch.rand(4, device="mps", generator=own).equal(first)
    with pytest.raises(RuntimeError, match="RNG state is wrong size"):
        own.set_state(torch.get_rng_state())


@pytest.mark.parametrize("by_event", [False, True])
def test_a_copy_that_nothing_has_waited_for(by_event):
    start, end = (torch.mps.Event(enable_timing=True) for _ in range(2))
    start.record()
    x = torch.ones(2, device="mps").to("cpu", non_blocking=True)
    end.record()
    assert x.isnan().all()
    end.synchronize() if by_event else torch.mps.synchronize()
    assert x.tolist() == [1, 1] and start.elapsed_time(end) > 0


@pytest.mark.skipif(not hasattr(torch.mps, "Stream"), reason="this torch has one stream")
def test_streams():
    with torch.mps.stream(side := torch.mps.Stream()):
        x = torch.ones(1, device="mps").to("cpu", non_blocking=True)
        assert torch.mps.current_stream() == side
    side.synchronize()
    assert x.item() == 1


def test_saving_and_copying():
    x, file = torch.arange(3.0, device="mps"), io.BytesIO()
    torch.save(x, file), file.seek(0)
    for twin in (torch.load(file), copy.deepcopy(x)):
        assert repr(twin) == "tensor([0., 1., 2.], device='mps:0')"


def test_the_host_can_share_a_storage():
    x = torch.zeros(2, dtype=torch.uint8, device="mps")
    torch.mps._host_alias_storage(x.untyped_storage()).fill_(7)
    assert x.tolist() == [7, 7]


def test_collectives_are_refused():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        with pytest.raises(NotImplementedError, match="distributed operator 'c10d::allreduce_'"):
            torch.distributed.all_reduce(torch.ones(1, device="mps"))
    finally:
        torch.distributed.destroy_process_group()


FALLBACK = """
    import os, warnings, torch
    os.environ["PYTORCH_ENABLE_MPS_FALLBACK"] = "1"  # This is too late.
    x = torch.ones(2, device="mps")
    with warnings.catch_warnings(record=True, action="always") as told:
        try:
            print(torch.special.ndtri(x).device, torch.special.ndtri(x).device)
        except NotImplementedError as error:
            print(str(error)[:60])
    print(*(f"{w.lineno} {str(w.message)[:70]}" for w in told))
"""


def test_the_fallback_is_read_as_torch_loads_and_warns_once():
    name = "The operator 'aten::special_ndtri.out' is not currently"
    assert python(FALLBACK) == f"{name} impl\n\n"
    printed = python(FALLBACK, env={"PYTORCH_ENABLE_MPS_FALLBACK": "1"})
    assert printed == f"mps:0 mps:0\n7 {name} supported on t\n"


def test_the_limit_of_memory_can_be_lifted_by_a_variable():
    code = "import torch; print(torch.empty(1 << 29, device='mps').device)"
    assert python(code, env={"PYTORCH_MPS_HIGH_WATERMARK_RATIO": "0.0"}) == "mps:0\n"


def test_workers_are_spawned_and_take_no_tensor_from_the_gpu():
    assert multiprocessing.get_start_method() == "spawn"
    with pytest.raises(RuntimeError, match="_share_filename_: only available on CPU"):
        list(torch.utils.data.DataLoader([torch.ones(1, device="mps")], num_workers=1))
    with pytest.raises(Exception, match=r"pickle|local object"):
        list(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=lambda x: x))
    with pytest.warns(UserWarning, match="not supported on MPS"):
        (batch,) = torch.utils.data.DataLoader([1], pin_memory=True)
    assert not batch.is_pinned()


def test_a_program_may_choose_to_fork_but_not_after_using_the_gpu():
    printed = python("""
        import multiprocessing, torch
        def work():
            try:
                print(torch.ones(1, device="mps").device, flush=True)
            except RuntimeError as error:
                print(str(error)[:41], flush=True)
        multiprocessing.set_start_method("fork")
        for _ in range(2):
            child = multiprocessing.Process(target=work)
            child.start(), child.join(), torch.ones(1, device="mps")
    """)
    assert printed == "mps:0\nMetal was used before this process forked\n"
