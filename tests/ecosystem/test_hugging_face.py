"""transformers, sentence-transformers, diffusers, PEFT and accelerate."""

import pytest
from support import missing, need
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


def test_a_whole_checkpoint_of_a_model_with_an_adapter_is_read_once(monkeypatch):
    source, reads, read = fresh(lora), [], torch.load
    torch.save(source.state_dict(), "whole.pt")
    monkeypatch.setattr(torch, "load", lambda *a, **k: reads.append(a) or read(*a, **k))
    assert md.load("whole.pt", "cpu", into=lora())(IDS).logits.equal(source(IDS).logits)
    assert len(reads) == 1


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
    base = md.load("saved", "cpu", into=transformers.LlamaModel(model.config))
    assert base(IDS)[0].equal(model.model(IDS)[0])
    model.config.num_hidden_layers = 1
    with pytest.raises(md.DeviceError, match=r"lacks: 'model\.layers\.1\."):
        md.load("saved", "cpu", into=type(model)(model.config))


def empty(make):
    with need("accelerate").init_empty_weights():
        return make()


def test_a_new_head_is_left_to_from_pretrained():
    source = llama()
    source.save_pretrained("saved")
    model = transformers.LlamaForSequenceClassification(source.config)
    before = str(model.state_dict())
    with pytest.raises(md.DeviceError, match=r"needs: 'score.weight'.*call from_pretrained"):
        md.load("saved", "cpu", into=model)
    assert str(model.state_dict()) == before
    model.save_pretrained("two")
    source.config.num_labels = 3
    with pytest.raises(md.DeviceError, match=r"shape \(2, 16\).*call from_pretrained"):
        md.load("two", "cpu", into=type(model)(source.config))


@pytest.mark.parametrize("wrap", [lambda x: x, torch.compile])
def test_the_folders_stop_tokens_hold(wrap):
    dev, source = md.as_device("sim"), llama()
    tokens = source.generate(IDS, max_new_tokens=6)[0].tolist()
    source.generation_config.eos_token_id = [tokens[4]]
    source.save_pretrained("saved")
    model = md.load("saved", dev, into=wrap(empty(llama)))
    assert model.generate(IDS | dev, max_new_tokens=6)[0].tolist() == tokens[:5]


def vit():
    config = transformers.ViTConfig(**SIZES, intermediate_size=16, image_size=4, patch_size=2)
    return transformers.ViTForImageClassification(config).eval()


@pytest.mark.parametrize("prefix", ["", "module."])
@pytest.mark.parametrize("names", ["the hub's", "the model's"])
def test_a_training_checkpoint_fills_a_model_of_transformers(names, prefix):
    source, x = vit(), torch.rand(1, 3, 4, 4)
    source.save_pretrained("saved")
    state = md.load("saved", "cpu") if names == "the hub's" else source.state_dict()
    torch.save({"config": source.config, "net": {prefix + k: v for k, v in state.items()}}, "a.pt")
    model = md.load("a.pt", "cpu", into=empty(vit))
    open("a.pt", "w").close()
    assert model(x).logits.equal(source(x).logits)


def test_the_files_dtype_holds_unless_one_was_chosen():
    llama().bfloat16().save_pretrained("saved")
    assert md.load("saved", "cpu", into=empty(llama)).dtype == torch.bfloat16
    assert md.load("saved", "cpu", into=llama()).dtype == torch.float32
    dev = md.cpu_device(dtype={"lm_head": "float16"})
    model = md.load("saved", dev, into=empty(llama))
    assert (model.dtype, model.lm_head.weight.dtype) == (torch.float32, torch.float16)


class Scaled(transformers.LlamaForCausalLM):
    def __init__(self, config, scale=2.0):
        super().__init__(config)
        self.register_buffer("scale", torch.full((4,), scale), persistent=False)


class NeedsMore(Scaled):
    def __init__(self, config, scale):
        super().__init__(config, scale)


@pytest.mark.parametrize("cls", [Scaled, NeedsMore])
@pytest.mark.parametrize("changed", [False, True])
def test_what_the_user_has_built_is_kept(cls, changed):
    def make():
        model = cls(llama().config, 3.0)
        if changed:
            model.lm_head = torch.nn.Sequential(torch.nn.Linear(16, 2))
        return model

    source = make().eval()
    source.generation_config.eos_token_id = 7
    source.save_pretrained("saved")
    model = md.load("saved", "cpu", into=empty(make))
    assert model(IDS).logits.equal(source(IDS).logits) and model.scale.tolist() == [3] * 4
    assert model.generation_config.eos_token_id == 7


ADAPTERS = {
    "dora": lambda peft: peft.LoraConfig(r=2, use_dora=True, modules_to_save=["lm_head"]),
    "ia3": lambda peft: peft.IA3Config(task_type="CAUSAL_LM"),
    "prompt": lambda peft: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_what_peft_loads(name):
    peft = need("peft")
    source = peft.get_peft_model(fresh(llama), ADAPTERS[name](peft))
    for p in source.parameters():
        p.data += torch.rand_like(p) * p.requires_grad
    source.save_pretrained("adapter")
    expected = peft.PeftModel.from_pretrained(fresh(llama), "adapter", torch_device="cpu")
    model = md.load("adapter", "cpu", into=peft.get_peft_model(fresh(llama), ADAPTERS[name](peft)))
    assert model.eval()(IDS).logits.equal(expected(IDS).logits)
    torch.save(source.state_dict(), "whole.pt")
    model = md.load("whole.pt", "cpu", into=peft.get_peft_model(llama(), ADAPTERS[name](peft)))
    assert model.eval()(IDS).logits.equal(expected(IDS).logits)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_alpha": 32}, "lora_alpha=32, and the model's has 8"),
        ({"target_modules": ["q_proj"]}, "adapter needs: .*v_proj"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "the model lacks: .*k_proj"),
    ],
)
def test_another_adapter_is_refused(options, message):
    peft, model = need("peft"), lora()
    peft.get_peft_model(llama(), peft.LoraConfig(r=2, **options)).save_pretrained("adapter")
    before = model(IDS).logits
    with pytest.raises(md.DeviceError, match=message):
        md.load("adapter", "cpu", into=model)
    assert model(IDS).logits.equal(before)


def test_diffusers_renames_its_old_keys():
    diffusers, safetensors = need("diffusers"), need("safetensors.torch")
    source = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2).eval()
    source.save_pretrained("vae")
    old = {k.replace("to_q", "query"): x for k, x in source.state_dict().items()}
    safetensors.save_file(old, "vae/diffusion_pytorch_model.safetensors")
    model = md.load("vae", "cpu", into=empty(lambda: type(source).from_config(source.config)))
    x = torch.rand(1, 3, 8, 8)
    assert old.keys() != source.state_dict().keys() and model(x).sample.equal(source(x).sample)


def test_a_real_model_keeps_the_dtypes_that_it_was_given():
    source, dev = llama(), md.cpu_device(dtype={"lm_head": None, "*": "bfloat16"})
    source.save_pretrained("saved")
    model = md.load("saved", "cpu", into=llama() | dev)
    assert (model.dtype, model.lm_head.weight.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(all_of(model), all_of(source | dev), rtol=0, atol=0)


@pytest.mark.model
def test_sentence_transformers(way):
    def make():
        try:
            return need("sentence_transformers").SentenceTransformer(
                "sentence-transformers/all-MiniLM-L6-v2",
                device="cpu",
                model_kwargs={"attn_implementation": "eager"},
            )
        except OSError as error:
            missing("models", f"MiniLM could not be downloaded: {error}")

    agree(make, lambda model: (model.encode(["a cat"], convert_to_tensor=True), model.device), way)
