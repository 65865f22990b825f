"""What CUDA's libraries and driver do otherwise than the CPU."""

import inspect

import pytest
import torch
from support import need
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


def test_attention_is_refused_when_no_allowed_kernel_takes_it():
    x = torch.rand(1, 2, 4, 8, device="cuda")
    wanted = functional.scaled_dot_product_attention(*[x.cpu()] * 3)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        torch.testing.assert_close(functional.scaled_dot_product_attention(x, x, x).cpu(), wanted)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert functional.scaled_dot_product_attention(*[x.half()] * 3).dtype == torch.float16
        with pytest.raises(RuntimeError, match="No available kernel"):
            functional.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU, nn.RNN])
def test_cudnns_rules_for_recurrent_layers(cls):
    layer, x = cls(2, 2).cuda(), torch.rand(3, 1, 2, device="cuda", requires_grad=True)

    def penalty():
        (grad,) = torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)
        grad.square().sum().backward()

    with pytest.raises(NotImplementedError, match="Double backwards"):
        penalty()
    with pytest.raises(RuntimeError, match="only be called in training mode"):
        layer.eval()(x)[0].sum().backward()
    with torch.backends.cudnn.flags(enabled=False):
        penalty()
    assert x.grad.any() and torch.backends.cudnn.version() > 90000


def test_cudnn_needs_a_contiguous_state():
    state = torch.zeros(2, 3, 2, device="cuda").transpose(0, 1)
    with pytest.raises(RuntimeError, match="hx is not contiguous"):
        nn.GRU(2, 2, 3).cuda()(torch.rand(1, 2, 2, device="cuda"), state)


def test_lstsq_has_one_driver():
    x = torch.eye(2, device="cuda")
    assert torch.linalg.lstsq(x, x).solution.equal(x)
    with pytest.raises(RuntimeError, match="other than `gels`"):
        torch.linalg.lstsq(x, x, driver="gelsd")


def test_a_generators_state_is_a_seed_and_an_offset():
    torch.manual_seed(5)
    first = torch.rand(4, device="cuda")
    assert not first.cpu().equal(torch.rand(4))
    assert torch.cuda.get_rng_state().view(torch.int64).tolist() == [5, 4]
    torch.cuda.set_rng_state(torch.tensor([5, 0]).view(torch.uint8))
    assert torch.rand(4, device="cuda").equal(first)


@pytest.mark.filterwarnings("ignore:torch.set_default_tensor_type")
def test_the_default_tensor_type():
    try:
        torch.set_default_tensor_type("torch.cuda.DoubleTensor")
        assert (torch.ones(1).is_cuda, torch.ones(1).dtype) == (True, torch.float64)
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.ones(1).is_cpu


def test_a_fraction_of_the_memory():
    try:
        torch.cuda.set_per_process_memory_fraction(0.1)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(200 << 20, dtype=torch.uint8, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.empty(200 << 20, dtype=torch.uint8, device="cuda").is_cuda


@pytest.mark.filterwarnings("ignore")
def test_the_profiler_is_quiet(capfd):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.ones(2, device="cuda").sin()
    assert "aten::sin" in profile.key_averages().table()
    assert "Failed to record" not in capfd.readouterr().err


def _arguments(name):
    return {
        "caching_allocator_alloc": (8,),
        "caching_allocator_delete": (8,),
        "can_device_access_peer": (0, 1),
        "change_current_allocator": (torch.cuda.memory._CUDAAllocator(None),),
        "check_error": (0,),
        "CudaError": (2,),
        "CUDAPluggableAllocator": ("libc.so.6", "malloc", "free"),
        "device": (0,),
        "device_of": (torch.ones(1),),
        "ExternalStream": (1,),
        "get_stream_from_external": (1,),
        "manual_seed": (0,),
        "manual_seed_all": (0,),
        "set_device": (0,),
        "set_per_process_memory_fraction": (1.0,),
        "set_rng_state": (torch.cuda.get_rng_state(),),
        "set_rng_state_all": (torch.cuda.get_rng_state_all(),),
        "set_stream": (torch.cuda.current_stream(),),
        "set_sync_debug_mode": (0,),
        "stream": (None,),
        "StreamContext": (None,),
        "make_graphed_callables": (torch.sin, (torch.ones(1, device="cuda"),)),
        "graph": (None,),
        "execute_on_streams": ([torch.cuda.Stream()], torch.sin, [torch.ones(1, device="cuda")]),
        "export_dot": ("graph.dot",),
        "export_graph_data": ("graph.pickle",),
        "use_mem_pool": (None,),
    }.get(name, ())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(torch.cuda.__all__))
def test_each_public_name_works_or_says_that_it_is_not_simulated(name):
    found = getattr(torch.cuda, name)
    if callable(found) and not inspect.ismodule(found):
        try:
            found(*_arguments(name))
        except NotImplementedError as error:
            assert str(error).startswith("Simulated CUDA")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mixtral_gives_the_cpus_loss_and_gradients(dtype):
    hf = need("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 32}
    torch.manual_seed(0)
    model = hf.MixtralForCausalLM(
        hf.MixtralConfig(num_attention_heads=2, num_key_value_heads=1, **sizes)
    )
    results = []
    for device in ("cpu", "cuda"):
        ids = torch.arange(12, device=device).view(2, 6)
        loss = model.to(device, dtype)(ids, labels=ids).loss
        results.append([loss, *torch.autograd.grad(loss, model.parameters())])
    torch.testing.assert_close(*results, check_device=False, atol=0.02, rtol=0.02)
    assert model.generate(ids, max_new_tokens=2, min_new_tokens=2).shape == (2, 8)


def test_a_product_of_halves_may_be_float32():
    a = torch.full((2, 3), 300.0, dtype=torch.float16, device="cuda")
    assert torch.mm(a, a.T, out_dtype=torch.float32).tolist() == [[270_000] * 2] * 2
    added = torch.addmm(torch.ones(2, 2, device="cuda"), a, a.T, torch.float32, beta=2)
    assert added.tolist() == [[270_002] * 2] * 2
    with pytest.raises(RuntimeError, match="out_dtype"):
        torch.mm(a, a.T, out_dtype=torch.float64)
    with pytest.raises(RuntimeError, match="same device"):
        torch.mm(a, a.T.cpu(), out_dtype=torch.float32)
