"""Modules that override `to` or `_apply`, and what a model holds beside its weights."""

import sys
import types

import pytest
from support import need

import mldevices as md

torch = need("torch")
nn = torch.nn
HALF, BRAIN = md.cpu_device(dtype="float16"), md.cpu_device(dtype="bfloat16")


def form(x):
    return x.device, x.dtype


def arrival(dev):
    return form(torch.ones(1) | dev)


class Rotary(nn.Linear):
    """It lets its bias and its table change place, but keeps their precision."""

    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("table", torch.tensor([0.1, 0.2]))

    def _apply(self, fn):
        super()._apply(fn)
        self.table, self.bias.data = self.table.float(), self.bias.data.float()
        return self


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.calls = []

    def to(self, *args, **kwargs):
        self.calls.append(kwargs.get("dtype"))
        return super().to(*args, **kwargs)


def deep(module):
    return nn.Sequential(nn.Linear(2, 2), nn.ModuleDict({"inner": nn.Sequential(module)}))


def test_an_apply_override_runs_deep_in_a_model(wide):
    model = deep(rotary := Rotary())
    rotary.plain, weight = torch.ones(1), rotary.weight
    assert (model | wide) is model
    assert rotary.weight is weight
    assert form(weight) == form(rotary.plain) == form(model[0].weight) == arrival(wide)
    assert form(rotary.table) == form(rotary.bias) == (weight.device, torch.float32)


def test_an_optimizer_follows_what_the_override_decided(wide):
    rotary = Rotary()
    optimizer = torch.optim.Adam(rotary.parameters())

    def step():
        rotary.zero_grad()
        (rotary.weight.sum().float() + rotary.bias.sum()).backward()
        optimizer.step()

    step()
    (optimizer, deep(rotary)) | wide
    step()
    assert optimizer.state[rotary.bias]["exp_avg"].dtype == torch.float32
    assert form(optimizer.state[rotary.weight]["exp_avg"]) == arrival(wide)


@pytest.mark.parametrize("wrap", [deep, lambda module: module], ids=["nested", "alone"])
def test_a_to_override_runs_once_and_obeys_skip(wrap):
    counting = Counting()
    wrap(counting) | md.cpu_device(dtype="float64", skip=lambda path, leaf: "bias" in path)
    assert counting.calls == [torch.float64]
    assert (counting.weight.dtype, counting.bias.dtype) == (torch.float64, torch.float32)


def test_an_own_way_that_fails_is_undone(wide):
    class Broken(nn.Linear):
        def _apply(self, fn):
            super()._apply(fn)
            raise RuntimeError("out of order")

    model = nn.Sequential(nn.Linear(2, 2), Rotary(), Broken(2, 2))
    model(torch.ones(2)).sum().backward()
    before = model(torch.ones(2))
    with pytest.raises(md.DeviceError, match=r"x\[2\] \(Broken\).*out of order"):
        model | wide
    assert torch.equal(model(torch.ones(2)), before)
    assert {form(p.grad) for p in model.parameters()} == {form(model[1].table)} == {form(before)}


def test_a_later_failure_undoes_an_own_way(wide):
    class Fragile:
        pass

    md.register_leaf(Fragile, lambda obj, dev: 1 / 0)
    rotary = Rotary()
    before = rotary(torch.ones(2))
    with pytest.raises(ZeroDivisionError):
        (rotary, Fragile()) | wide
    assert torch.equal(rotary(torch.ones(2)), before)


def test_what_can_be_refused_is_refused_before_an_own_way_runs(wide):
    counting = Counting()
    with pytest.raises(md.DeviceError, match="meta tensor"):
        (counting, torch.ones(1, device="meta")) | wide
    assert counting.calls == []


@pytest.mark.parametrize("base", [nn.Module, object])
@pytest.mark.parametrize("spell", [torch.device, str, md.as_device])
def test_records_of_the_place_and_dtype_follow(wide, base, spell):
    class Store(base):
        def __init__(self):
            super().__init__()
            self.items, self.device, self.dtype = [torch.ones(2)], spell("cpu"), torch.float32
            self.offload_device, self.index_dtype = spell("cpu"), torch.int64

    store = Store() | wide
    assert type(store.device) is type(spell("cpu")) or isinstance(store.device, md.Device)
    place = md.as_device(store.device).native("torch")
    assert (store.items[0] + torch.ones(2, device=place, dtype=store.dtype)).tolist() == [2, 2]
    assert (place, store.dtype) == arrival(wide)
    assert (store.offload_device, store.index_dtype) == (spell("cpu"), torch.int64)


def test_a_record_that_named_something_else_stays(wide):
    holder = types.SimpleNamespace(x=torch.ones(1), device="cuda:7", dtype=torch.float16)
    assert ((holder | wide).device, (holder | wide).dtype) == ("cuda:7", torch.float16)


def test_a_hook_and_its_model_go_on_sharing_a_list(wide):
    model = nn.Linear(2, 2)
    seen = model.seen = []
    model.register_forward_hook(lambda module, args, out: seen.append(out.detach()))
    model(torch.ones(2))
    (model | wide)(torch.ones(2) | wide)
    assert model.seen is seen
    assert [form(x) for x in seen] == [arrival(wide)] * 2


def test_a_model_leaves_its_data_set_alone():
    model, half = nn.Linear(1, 1), md.cpu_device(dtype="bfloat16")
    data = model.data = torch.utils.data.TensorDataset(torch.tensor([1001.0]))
    assert (model | half).data is data
    assert data[0][0].item() == 1001
    assert "data set" in md.describe(model).left_alone[0].why
    assert (data | half)[0][0].dtype == torch.bfloat16


def test_freed_memory_is_never_read(wide):
    model = nn.Linear(2, 2)
    model.gathered = torch.ones(2**20)
    model.gathered.untyped_storage().resize_(0)
    with pytest.raises(md.DeviceError, match=r"x.gathered .*memory was freed"):
        model | wide
    assert model.weight.dtype == torch.float32


@pytest.mark.parametrize("in_model", [False, True])
def test_the_scales_of_a_parameter_follow_it_uncast(wide, in_model):
    class Scaled(nn.Parameter):
        pass

    weight = Scaled(torch.ones(2))
    weight.state = types.SimpleNamespace(scales=torch.tensor([0.1]))
    moved = (nn.ParameterList([weight]) | wide)[0] if in_model else weight | wide
    assert (type(moved), form(moved), moved is weight) == (Scaled, arrival(wide), in_model)
    assert form(moved.state.scales) == (moved.device, torch.float32)
    assert in_model or weight.state.scales.is_cpu


@pytest.mark.parametrize("trainable", [False, True])
def test_a_sparse_member_works_or_is_refused(wide, trainable):
    model, eye = nn.Linear(2, 2), torch.eye(2).to_sparse()
    if trainable:
        model.graph = nn.Parameter(eye)
    else:
        model.register_buffer("graph", eye)
    if wide.backend == "plugin":
        with pytest.raises(md.DeviceError, match=r"x.graph .*sparse.*skip="):
            model | wide
        assert model.weight.dtype == torch.float32
    else:
        assert form((model | wide).state_dict()["graph"]) == arrival(wide)
    assert model.state_dict()["graph"].cpu().to_dense().tolist() == [[1, 0], [0, 1]]


def test_an_attribute_that_an_override_only_reads_is_moved(wide):
    class Reading(nn.Linear):
        def _apply(self, fn):
            self.rows = len(self.table.to(self.table.device))
            return super()._apply(fn)

    module = Reading(2, 2)
    module.table = torch.ones(2)
    assert form(wide(module, strict=True).table) == arrival(wide)


@pytest.mark.parametrize("held", ["attribute", "dict"])
def test_what_an_override_assigns_is_as_it_wants_even_if_unchanged(wide, held):
    class Placing(nn.Linear):
        def _apply(self, fn):
            super()._apply(fn)
            store = vars(self) if held == "attribute" else self.tables
            store["table"] = store["table"].to(self.weight.device)
            return self

    module, table = Placing(2, 2), torch.ones(2)
    module.tables = {}
    store = vars(module) if held == "attribute" else module.tables
    store["table"] = table
    module | wide
    assert form(store["table"]) == (module.weight.device, torch.float32)
    assert (store["table"] is table) == module.weight.is_cpu


def test_only_whole_words_keep_a_device_attribute_where_it_is(wide):
    cpu = torch.device("cpu")
    follow = ["history_device", "ghost_device", "restoreDevice", "story_device", "hostileDevice"]
    stay = ["storage_device", "_cpu_device", "offloading_device", "paramHostDevice"]
    out = types.SimpleNamespace(x=torch.ones(1), **dict.fromkeys(follow + stay, cpu)) | wide
    assert [getattr(out, name) for name in follow] == [out.x.device] * 5
    assert [getattr(out, name) for name in stay] == [cpu] * 4


def test_an_override_that_holds_its_callers_frame_is_no_signal_handler(wide):
    class Inspecting(nn.Linear):
        def _apply(self, fn):
            caller = sys._getframe(1)
            raise ValueError(f"called from line {caller.f_lineno}")

    with pytest.raises(md.DeviceError, match=r"x\[0\] \(Inspecting\).*called from line"):
        nn.Sequential(Inspecting(2, 2)) | wide


def test_an_override_may_compute_with_a_cast_integer():
    class Table(nn.Linear):
        def to(self, *args, **kwargs):
            self.steps = self.steps.to(*args, **kwargs)
            self.table = self.steps.to(*args, **kwargs) / 2
            self.as_floats = self.mask.to(*args, **kwargs)
            return super().to(*args, **kwargs)

    layer = Table(1, 1)
    layer.steps, layer.mask = torch.tensor([2049]), torch.tensor([True])
    nn.Sequential(layer) | HALF
    assert (layer.steps.tolist(), layer.mask.dtype) == ([2049], torch.bool)
    assert layer.table.dtype == layer.as_floats.dtype == torch.float16


def test_an_override_that_sets_data_obeys_skip():
    class ByData(nn.Linear):
        def to(self, *args, **kwargs):
            for p in self.parameters():
                p.data = p.data.to(*args, **kwargs)
            return self

    layer = ByData(1, 1)
    bias = layer.bias.item()
    HALF(nn.Sequential(layer), skip=lambda path, leaf: "bias" in path)
    assert (layer.weight.dtype, layer.bias.item()) == (torch.float16, bias)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("takes_dtype", [False, True])
def test_a_to_that_is_written_with_the_pipe(wide, nested, takes_dtype):
    class Piping(nn.Linear):
        def to(self, device):
            return self | md.as_device(device)

    class Casting(nn.Linear):
        def to(self, device, dtype=None):
            return self | md.as_device(device, dtype=dtype)

    cls = Casting if takes_dtype else Piping
    layer, expected = cls(2, 2), form(torch.ones(1) | wide)
    wide(nn.Sequential(layer) if nested else layer, skip=lambda path, leaf: "bias" in path)
    assert (form(layer.weight), form(layer.bias)) == (expected, form(torch.ones(1)))
    assert cls(2, 2).to(expected[0]).weight.device == expected[0]


def test_a_to_that_always_raises_is_no_error_with_nothing_to_do():
    class Fixed(nn.Linear):
        def to(self, *args, **kwargs):
            raise RuntimeError("it can't be moved")

    layer = Fixed(1, 1)
    assert (layer | md.cpu_device()) is layer
    assert (nn.Sequential(layer) | md.cpu_device(dtype="float32"))[0] is layer
    with pytest.raises(md.DeviceError, match="can't be moved"):
        layer | HALF


def test_a_to_that_does_nothing_leaves_all_or_nothing(place):
    class Deaf(nn.Linear):
        def to(self, *args, **kwargs):
            return self

    if place == md.cpu_device():
        pytest.skip("the place does not change")
    alone, inner = Deaf(1, 1), Deaf(1, 1)
    alone.scales, inner.scales = {"s": torch.ones(1)}, {"s": torch.ones(1)}
    with pytest.warns(md.DeviceWarning, match=r"x \(Deaf\) stays on cpu"):
        alone | place
    nn.Sequential(inner) | place
    assert md.get_device([alone.weight, alone.scales]) == md.cpu_device()
    assert md.get_device([inner.weight, inner.scales]) == place
