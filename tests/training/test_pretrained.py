"""Real models, which are downloaded."""

import pytest
from support import device_or_skip, library_of, missing, need

import mldevices as md

pytestmark = pytest.mark.model


def load(kind, name):
    transformers = need("transformers")
    try:
        model = getattr(transformers, kind).from_pretrained(name)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        return missing("models", f"{name} could not be downloaded: {error}")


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
