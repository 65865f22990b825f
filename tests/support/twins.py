"""Move an object, move its twin in the package's own way, and then use both."""

import gc
import io
from typing import NamedTuple

import numpy as np

import mldevices as md
from support import need

torch = need("torch")


class Way(NamedTuple):
    """A cast or a change of place, in torch's terms and in ours."""

    device: str
    dtype: object = None

    @property
    def dev(self):
        return md.as_device(self.device, dtype=self.dtype)

    def __call__(self, x):
        """Return `x.to(...)`, with no cast for integers."""
        integer = isinstance(x, torch.Tensor) and not x.is_floating_point()
        return x.to(self.device) if integer or self.dtype is None else x.to(self.device, self.dtype)


WAYS = {"cast": Way("cpu", torch.float64), "device": Way("sim:0")}


def fresh(make):
    torch.manual_seed(0)
    np.random.seed(0)
    return make()


def moved(make, dev):
    """Return a moved object whose source is gone."""
    source = fresh(make)
    result = source | dev
    assert type(result) is type(source)
    del source
    gc.collect()
    return result


def plain(x):
    if isinstance(x, torch.Tensor):
        return str(x.device), x.dtype, np.array(x.detach().cpu().double().tolist())
    if isinstance(x, dict):
        return {key: plain(value) for key, value in x.items()}
    return [plain(item) for item in x] if isinstance(x, list | tuple) else x


def agree(make, use, way, own=None):
    """`use` must give the same after our move as after the package's own."""
    twin = (own or way)(fresh(make))
    expected = plain(fresh(lambda: use(twin)))
    ours = moved(make, way.dev)
    got = plain(fresh(lambda: use(ours)))
    assert expected is not None
    assert "nan" not in str(expected)
    assert_close(got, expected)


def assert_close(got, expected):
    """Only the last bits may differ, as they do when TorchScript optimizes a later call."""
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        assert_close(list(got.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_close(*pair)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_allclose(got, expected, rtol=1e-12, atol=1e-14, strict=True)
    else:
        assert got == expected


def trained(model, loss):
    """Return a loss, its gradients, and the model's state after a save and a load."""
    loss.backward()
    file = io.BytesIO()
    torch.save({k: v.cpu() for k, v in model.state_dict().items() if torch.is_tensor(v)}, file)
    file.seek(0)
    saved = torch.load(file)
    model.load_state_dict(saved, strict=False)
    return loss, [p.grad for p in model.parameters()], saved
