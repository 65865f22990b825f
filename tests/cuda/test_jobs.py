"""Whole jobs: real data, a real model, and a GPU that fills up."""

import copy
import gc
from functools import partial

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


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("repeats", [1, 64])
def test_the_digits_come_home_from_a_busy_gpu(gpu, non_blocking, pin_memory, repeats):
    digits = need("sklearn.datasets").load_digits()
    images, labels = torch.tensor(digits.images).repeat(1, repeats, 1), torch.tensor(digits.target)
    data = torch.utils.data.TensorDataset(images, labels)
    loader = torch.utils.data.DataLoader(data, 64, pin_memory=pin_memory)
    kept = [[gpu.put(x.numpy() * 0) for x in batch] for batch in loader]
    gpu.queue_compute()
    piped = loader | gpu.dev.with_options(non_blocking=non_blocking)
    for targets, batch in zip(kept, piped, strict=True):
        for target, x in zip(targets, batch, strict=True):
            gpu.copy_later(target, x)
    got_images, got_labels = zip(*(kept | md.cpu_device(library="torch")), strict=True)
    assert torch.equal(torch.cat(got_images), images)
    assert torch.equal(torch.cat(got_labels), labels)


def test_the_loop_races_agree_with_their_peers(gpu):
    def step(batches):
        return [gpu.read(x).sum() + gpu.read(y).sum() for x, y in batches]

    races = need("benchmarks.gpu_races")
    send = races._asarray if gpu.library == "cupy" else partial(races._to, gpu.dev.native())
    data = [(gpu.host(np.full(4, i)), gpu.host(np.ones(2))) for i in range(3)]
    for race in races._loop_races(gpu.dev, "loop", step, data, send, is_small=True):
        assert race.ours(data) == race.theirs(data) == [2, 6, 10]
