"""Whole jobs: real data, a real model, and a GPU that fills up."""

import copy
import gc

import numpy as np
import pytest
from support import assert_same, device_or_skip, library_of, missing, need

import mldevices as md

torch = need("torch")
MiB = 1 << 20


@pytest.mark.parametrize("how", [{}, {"pin_memory": True}, {"num_workers": 2}], ids=str)
def test_the_digits_go_through_a_loader_and_come_home(how):
    digits = need("sklearn.datasets").load_digits()
    images, labels = torch.tensor(digits.images), torch.tensor(digits.target)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, labels), 64, **how)
    dev = md.gpu_device()
    assert str(dev) == "cuda:0"
    batches = list(loader | dev)
    assert {x.device for batch in batches for x in batch} == {torch.device("cuda:0")}
    got_images, got_labels = map(torch.cat, zip(*(batches | md.cpu_device()), strict=True))
    assert torch.equal(got_images, images)
    assert torch.equal(got_labels, labels)


@pytest.mark.model
def test_minilm_passes_over_both_gpus_and_cupy_bit_for_bit(packed):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        path = need("huggingface_hub").hf_hub_download(name, "model.safetensors")
    except OSError as error:
        missing("models", f"{name} could not be downloaded: {error}")
    state = original = need("safetensors.torch").load_file(path)
    for target in ("torch@cuda:0", "torch@cuda:1", "cupy@cuda:1", "cupy@cuda:0", "torch@cpu"):
        dev = device_or_skip(target)
        state = state | dev
        gc.collect()
        assert md.get_device(state) == dev
        assert {library_of(x) for x in state.values()} == {dev.adaptor.library}
    assert list(state) == list(original)
    for key, tensor in original.items():
        assert (state[key].dtype, state[key].shape) == (tensor.dtype, tensor.shape)
        assert state[key].numpy().tobytes() == tensor.numpy().tobytes()


@pytest.fixture
def little_room(gpu):
    import cuda_standin

    gc.collect()
    gpu.dev.empty_cache()
    before = cuda_standin.set_room(gpu.index, 50 * MiB)
    yield
    cuda_standin.set_room(gpu.index, before)


@pytest.mark.standin
@pytest.mark.parametrize("busy", [False, True])
def test_running_out_of_memory_leaves_a_model_as_it_was(gpu, little_room, busy):
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(6)))
    twin, parameters, x = copy.deepcopy(model), list(model.parameters()), torch.ones(2048)
    addresses = [p.data_ptr() for p in parameters]
    free = gpu.dev.memory_info().free
    if busy:
        gpu.queue_compute()
    with pytest.raises(md.DeviceError, match=r"[1-4]\W+weight.* out of memory") as caught:
        (model if gpu.library == "torch" else model.state_dict()) | gpu.dev
    assert [p.data_ptr() for p in model.parameters()] == addresses
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert torch.equal(model(x), twin(x))
    gpu.dev.empty_cache()
    assert gpu.dev.memory_info().free == free  # Though the error is still held.
    del caught
    fits = model[0].state_dict() | gpu.dev
    assert np.array_equal(gpu.read(fits["bias"]), twin[0].bias.detach())


@pytest.mark.standin
@pytest.mark.parametrize("gpu", ["cupy@cuda:0"], indirect=True)  # torch keeps no dense copies.
def test_arrays_go_one_at_a_time_where_their_dense_copies_do_not_all_fit(gpu, little_room):
    other = device_or_skip("cupy@cuda:1")
    # They leave 10 MiB, and a dense copy of each takes 4.
    strided = [gpu.put(np.full(2 * MiB, i, "float32"))[::2] for i in range(5)]
    moved = strided | other
    assert md.get_device(moved) == other
    for i, x in enumerate(moved):
        assert_same(x, np.full(MiB, i, "float32"))
