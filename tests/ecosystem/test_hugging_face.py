"""transformers, diffusers, PEFT and accelerate."""

import pytest
from support import need
from support.twins import WAYS, Way, agree, fresh, moved, trained

import mldevices as md

torch, transformers = need("torch"), need("transformers")
IDS = torch.tensor([[1, 5, 3, 7]])
SIZES = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def llama():
    config = transformers.LlamaConfig(**SIZES, intermediate_size=16, attn_implementation="eager")
    return transformers.LlamaForCausalLM(config).eval()


def gpt2():
    config = transformers.GPT2Config(
        **SIZES, attn_implementation="eager", eos_token_id=2, bos_token_id=1
    )
    return transformers.GPT2LMHeadModel(config).eval()


def lora():
    peft = need("peft")
    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, init_lora_weights=False))


@pytest.mark.parametrize("make", [llama, gpt2, lora])
def test_a_language_model_trains_and_generates(make, way):
    def use(model):
        ids = way(IDS)
        tokens = model.generate(input_ids=ids, max_new_tokens=3, do_sample=False, pad_token_id=0)
        return (
            trained(model, model(input_ids=ids, labels=ids).loss),
            tokens,
            model.device,
            model.dtype,
        )

    def own(model):
        way(model).tie_weights()  # On a plug-in device, `to` unties them.
        return model

    agree(make, use, way, own)


@pytest.mark.parametrize("kind", ["DynamicCache", "StaticCache"])
@torch.no_grad()
def test_a_cache_goes_on(kind, way):
    """A cache has no `to`, so the twin is one that was filled after the move."""

    def filled(model, ids):
        size = {"max_cache_len": 8} if kind == "StaticCache" else {}
        cache = getattr(transformers, kind)(config=model.config, **size)
        model(ids[:, :3], past_key_values=cache)
        return cache

    model, ids = way(fresh(llama)), way(IDS)
    cache = moved(lambda: filled(llama(), IDS), way.dev)
    got, expected = (
        model(ids[:, 3:], past_key_values=c).logits for c in (cache, filled(model, ids))
    )
    torch.testing.assert_close(got.cpu(), expected.cpu(), atol=1e-5, rtol=1e-4)
    assert (cache.layers[0].keys.device, cache.layers[0].keys.dtype) == (got.device, got.dtype)


@pytest.mark.parametrize("way", [Way("cpu", torch.bfloat16), *WAYS.values()], ids=str)
def test_a_diffusion_pipeline(way):
    diffusers = need("diffusers")

    def make():
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        unet = diffusers.UNet2DModel(
            4, block_out_channels=[8], norm_num_groups=2, add_attention=False, **blocks
        )
        pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def use(pipeline):
        scheduler, x = pipeline.scheduler, way(torch.randn(1, 3, 4, 4))
        scheduler.set_timesteps(3)
        with torch.no_grad():
            for t in scheduler.timesteps:
                x = scheduler.step(pipeline.unet(x, t).sample, t, x).prev_sample
        return x, pipeline.device, pipeline.dtype, scheduler.alphas_cumprod

    agree(make, use, way)


def net():
    return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))


def test_a_model_and_optimizer_that_accelerate_prepared(way):
    def make():
        model = net()
        return (
            need("accelerate")
            .Accelerator(cpu=True)
            .prepare(model, torch.optim.Adam(model.parameters()))
        )

    def use(pair):
        model, optimizer = pair
        result = trained(model, model(way(torch.ones(2))).sum())
        optimizer.step()
        return result, list(model.parameters())

    def own(pair):
        model = way(pair[0])
        return model, torch.optim.Adam(model.parameters())

    agree(make, use, way, own)


def test_a_dispatched_model_is_cast_but_not_moved(tmp_path):
    accelerate = need("accelerate")

    def make():
        return accelerate.dispatch_model(net(), {"0": "cpu", "1": "cpu"}, force_hooks=True)

    agree(make, lambda model: model(torch.ones(2).double()), WAYS["cast"])
    offloaded = accelerate.dispatch_model(
        net(), {"0": "cpu", "1": "disk"}, "cpu", offload_dir=tmp_path
    )
    for model, why in ((make(), "placed by accelerate"), (offloaded, "meta tensor")):
        before = model(torch.ones(2))
        with pytest.raises(md.DeviceError, match=why):
            model | WAYS["device"].dev
        assert torch.equal(model(torch.ones(2)), before)


@pytest.mark.parametrize("shard", ["1GB", "2KB"])
@pytest.mark.parametrize("make", [llama, gpt2])
def test_a_saved_folder_fills_an_empty_model(make, shard):
    dev, source = md.as_device("sim"), make()
    source.save_pretrained("folder", max_shard_size=shard)
    with need("accelerate").init_empty_weights():
        model = make()
    md.load("folder", dev, into=model)
    assert len(list(model.parameters())) == len(list(source.parameters()))
    torch.testing.assert_close(model(IDS | dev).logits.cpu(), source(IDS).logits)


def test_an_adapters_folder_fills_its_model():
    dev, source, model = md.as_device("sim"), fresh(lora), fresh(lora)
    for name, p in source.named_parameters():
        p.data += "lora" in name
    source.save_pretrained("adapter")
    md.load("adapter", dev, into=model)
    torch.testing.assert_close(model(IDS | dev).logits.cpu(), source(IDS).logits)
    with pytest.raises(md.DeviceError, match="lacks what the model needs"):
        md.load("adapter", dev, into=llama())


def test_a_diffusers_folder_fills_an_empty_model():
    diffusers, dev = need("diffusers"), md.as_device("sim")
    source = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2).eval()
    source.save_pretrained("vae")
    with torch.device("meta"):
        model = diffusers.AutoencoderKL.from_config(source.config).eval()
    x = torch.rand(1, 3, 8, 8)
    torch.testing.assert_close(
        md.load("vae", dev, into=model)(x | dev).sample.cpu(), source(x).sample
    )


def t5():
    config = transformers.T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    return transformers.T5ForConditionalGeneration(config).eval()


def mamba():
    return transformers.MambaForCausalLM(transformers.MambaConfig(**SIZES, state_size=2)).eval()


def gemma():
    config = transformers.GemmaConfig(**SIZES, intermediate_size=16, num_key_value_heads=2)
    return transformers.GemmaForCausalLM(config).eval()


def all_of(model):
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers()])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("make", [llama, t5, mamba, gemma])
@pytest.mark.parametrize("nested", [False, True])
def test_a_cast_gives_what_from_pretrained_gives(make, dtype, nested):
    model = make()
    model.save_pretrained("saved")
    expected = all_of(type(model).from_pretrained("saved", dtype=dtype))
    state = torch.get_rng_state()
    (torch.nn.Sequential(model) if nested else model) | md.cpu_device(dtype=dtype)
    torch.testing.assert_close(all_of(model), expected, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("together", [False, True])
def test_an_optimizers_state_stays_in_float32_with_its_layer(together):
    model, half = t5(), md.cpu_device(dtype="float16")
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    model(IDS, decoder_input_ids=IDS, labels=IDS).loss.backward(), optimizer.step()
    (model, optimizer) | half if together else (model | half, optimizer | half)
    pairs = {(p.dtype, s["momentum_buffer"].dtype) for p, s in optimizer.state.items()}
    assert pairs == {(torch.float16,) * 2, (torch.float32,) * 2}


def test_a_cast_keeps_the_layers_that_diffusers_keeps():
    cls = need("diffusers").WanTransformer3DModel
    sizes = {"attention_head_dim": 12, "text_dim": 4, "freq_dim": 4, "ffn_dim": 4}
    model = cls(num_attention_heads=1, num_layers=1, **sizes)
    model.save_pretrained("saved")
    expected = all_of(cls.from_pretrained("saved", torch_dtype=torch.bfloat16))
    got = all_of(model | md.cpu_device(dtype="bfloat16"))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_a_head_that_the_model_lacks_is_dropped_but_no_layer_is():
    model = llama()
    model.save_pretrained("saved")
    with pytest.warns(md.DeviceWarning, match="lacks: 'lm_head.weight'"):
        md.load("saved", "cpu", into=transformers.LlamaModel(model.config))
    model.config.num_hidden_layers = 1
    with pytest.raises(md.DeviceError, match=r"lacks: 'model\.layers\.1\."):
        md.load("saved", "cpu", into=type(model)(model.config))
