"""Real models, which are downloaded."""

import pytest
from support import device_or_skip, library_of, missing, need, python

import mldevices as md

pytestmark = pytest.mark.model


def load(kind, name):
    transformers = need("transformers")
    try:
        model = getattr(transformers, kind).from_pretrained(name)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        return missing("models", f"{name} could not be downloaded: {error}")


@pytest.mark.slow
def test_minilm_passes_through_every_library():
    torch = need("torch")
    model, tokenizer = load("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")
    state = original = model.state_dict()
    for target in ("pyopencl@opencl:0", "jax@xla:1", "mlx@cpu", "numpy@cpu", "torch@cpu"):
        dev = device_or_skip(target)
        state = state | dev
        assert {library_of(x) for x in state.values()} == {dev.adaptor.library}
    assert (list(state), state._metadata) == (list(original), original._metadata)
    for name, tensor in original.items():
        assert (state[name].dtype, state[name].shape) == (tensor.dtype, tensor.shape)
        assert state[name].numpy().tobytes() == tensor.numpy().tobytes()

    reloaded = type(model)(model.config).eval()
    reloaded.load_state_dict(state)
    batch = tokenizer(["Any data on any device."], return_tensors="pt")
    assert torch.equal(reloaded(**batch).last_hidden_state, model(**batch).last_hidden_state)


@pytest.mark.slow
def test_distilgpt2_trains_and_generates_in_bfloat16():
    torch = need("torch")
    model, tokenizer = load("AutoModelForCausalLM", "distilbert/distilgpt2")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    batch = tokenizer("The capital of France is", return_tensors="pt")

    def step():
        optimizer.zero_grad()
        loss = model(**batch, labels=batch["input_ids"]).loss
        loss.backward()
        optimizer.step()
        return loss.item()

    first = step()
    model, optimizer, batch = (model, optimizer, batch) | md.cpu_device(dtype="bfloat16")
    weight = model.lm_head.weight
    assert weight is model.transformer.wte.weight
    assert {p.dtype for p in model.parameters()} == {optimizer.state[weight]["exp_avg"].dtype}
    assert (weight.dtype, batch["input_ids"].dtype) == (torch.bfloat16, torch.int64)
    before = weight.detach().clone()
    assert step() < first
    assert not torch.equal(weight, before)
    tokens = model.generate(**batch, max_new_tokens=4, min_new_tokens=4, do_sample=False)
    assert len(tokenizer.decode(tokens[0])) > len("The capital of France is")


def distilgpt2_file():
    try:
        return need("huggingface_hub").hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except OSError as error:
        return missing("models", f"distilgpt2 could not be downloaded: {error}")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["torch@sim:0", "jax@xla:1", "pyopencl@opencl:0"])
def test_distilgpt2_loads_with_equal_bits(target):
    library, spec = target.split("@")
    need("torch") if spec == "sim:0" else device_or_skip(target)
    python(f"""
        import safetensors.numpy, mldevices as md
        from support import read
        dev = md.as_device({spec!r}, library={library!r})
        state = md.load({distilgpt2_file()!r}, dev)
        expected = safetensors.numpy.load_file({distilgpt2_file()!r})
        assert md.get_device(state) == dev and state.keys() == expected.keys()
        assert all(read(state[name]).tobytes() == x.tobytes() for name, x in expected.items())
    """)


@pytest.mark.slow
def test_real_models_on_the_simulated_gpu():
    need("transformers"), distilgpt2_file()
    python("""
        from benchmarks.simulated import races
        results = [(race.ours(None), race.theirs(None)) for race in races()]
        assert len(results) == 4 and all(ours == theirs for ours, theirs in results), results
    """)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("AutoModelForCausalLM", "distilbert/distilgpt2"),
        ("AutoModelForSeq2SeqLM", "google-t5/t5-small"),
        ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
        ("AutoModelForSeq2SeqLM", "google/flan-t5-small"),
        ("AutoModelForMaskedLM", "google-bert/bert-base-uncased"),
    ],
)
def test_a_downloaded_folder_fills_an_empty_model(kind, name):
    need("accelerate"), load(kind, name)
    python(f"""
        import os, accelerate, huggingface_hub, torch, transformers, mldevices as md
        dev, auto = md.as_device("sim"), transformers.{kind}
        folder = os.path.dirname(huggingface_hub.hf_hub_download({name!r}, "model.safetensors"))
        expected = auto.from_pretrained(folder)
        with accelerate.init_empty_weights():
            model = auto.from_config(transformers.AutoConfig.from_pretrained(folder))
        assert md.load(folder, dev, into=model).eval().device == dev.native("torch")
        assert len(list(model.parameters())) == len(list(expected.parameters()))
        ids = torch.tensor([[101, 2023, 2003, 102]])
        batch = dict.fromkeys(["input_ids", "decoder_input_ids"][: 1 + ("t5" in folder)], ids)
        torch.testing.assert_close(model(**batch | dev)[0].cpu(), expected(**batch)[0])
        if model.can_generate():
            tokens = model.cpu().generate(ids, max_new_tokens=5)
            assert tokens.equal(expected.generate(ids, max_new_tokens=5))
    """)
