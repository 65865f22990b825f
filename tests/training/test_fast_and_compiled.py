"""The fast path and `torch.compile` give what the general path gives."""

import collections
import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import need, other_float
from support.models import trained

import mldevices as md
from mldevices.adaptors import fast
from mldevices.adaptors.transaction import move as move_generally

torch = need("torch")
nn = torch.nn
HALF = md.cpu_device(dtype="float16")
Pair = collections.namedtuple("Pair", "left right")

# On Metal, a float64 is narrowed with a warning. Here that is only one more route.
pytestmark = pytest.mark.filterwarnings("ignore:.*which torch cannot hold on metal")


class Measured(torch.Tensor):
    pass


@dataclasses.dataclass
class Box:
    content: object


def measured(unit=None):
    x = torch.ones(2).as_subclass(Measured)
    if unit:
        x.unit = unit
    return x


def cached():
    model = nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(3)))
    model[2].weight, model.cache, model.sizes = model[0].weight, torch.ones(2), [2, 2]
    model[1].bias.grad = torch.ones(2)
    return model


LEAVES = {
    "float": lambda: torch.arange(3.0),
    "integer": lambda: torch.arange(3),
    "double": lambda: torch.ones(2, dtype=torch.float64),
    "subclass": measured,
    "subclass with a unit": lambda: measured("m"),
    "parameter": lambda: nn.Parameter(torch.ones(2)),
    "parameter with a gradient": lambda: trained()[0][0].bias,
    "input with a graph": lambda: torch.ones(2, requires_grad=True),
    "matrix and transpose": lambda: [(x := torch.ones(2, 3)), x.T],
    "module": lambda: trained()[0],
    "module with a tie and a cache": cached,
    "tied state": lambda: cached().state_dict(),
    "wide dict": lambda: {str(i): torch.full((1,), i / 2) for i in range(20)},
    "model and optimizer": trained,
    "model state": lambda: trained()[0].state_dict(),
    "optimizer state": lambda: trained()[1].state_dict(),
    "numpy": lambda: np.ones(2, "float32"),
    "text": lambda: ["a", 1, None],
}
CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "dict": lambda items: {f"k{i}": item for i, item in enumerate(items)},
    "pair": lambda items: Pair(items[0], items[-1]),
    "box": Box,
    "shared": lambda items: {"a": items, "b": items},
    "alike": lambda items: [items[:], items[:]],
}
RECIPES = st.recursive(
    st.sampled_from(list(LEAVES)),
    lambda inner: st.tuples(
        st.sampled_from(list(CONTAINERS)), st.lists(inner, min_size=1, max_size=3)
    ),
    max_leaves=5,
)


def build(recipe):
    if isinstance(recipe, str):
        return LEAVES[recipe]()
    return CONTAINERS[recipe[0]]([build(child) for child in recipe[1]])


def outline(x, seen):
    """Return all that can be observed: types, values, attributes, and what is shared."""
    if x is None or isinstance(x, str | int | float):
        return x
    if id(x) in seen:
        return "again", seen[id(x)][0]
    seen[id(x)] = len(seen), x
    if isinstance(x, torch.Tensor):
        memory = seen.setdefault(("memory", x.untyped_storage().data_ptr()), (len(seen), x))[0]
        facts = type(x), x.dtype, x.device, x.stride(), x.requires_grad, x.is_leaf, memory
        unit = getattr(x, "unit", None)
        return facts, x.cpu().tolist(), unit, outline(x.grad, seen) if x.is_leaf else None
    if isinstance(x, np.ndarray):
        return x.dtype, x.tolist()
    if isinstance(x, nn.Module | torch.optim.Optimizer):
        state = x.state_dict(keep_vars=True) if isinstance(x, nn.Module) else x.state_dict()
        return type(x), outline(state, seen), outline(getattr(x, "cache", None), seen)
    items = (
        x.items() if isinstance(x, dict) else vars(x).items() if type(x) is Box else enumerate(x)
    )
    return type(x), [(key, outline(child, seen)) for key, child in items]


def outcome(recipe, move):
    x = build(recipe)
    return outline([x, move(x)], {})


def compiled(function, **how):
    torch._dynamo.reset()
    return torch.compile(function, backend="eager", **how)


@settings(max_examples=150)
@given(RECIPES, st.sampled_from([None, "float16", "float64"]))
def test_the_quick_and_general_walks_agree(place, recipe, dtype):
    dev = place.with_options(dtype=other_float(place) if dtype == "float64" else dtype)
    expected = outcome(recipe, lambda x: move_generally(x, dev))
    # The second move finds the routes that the first has left on the device.
    assert outcome(recipe, dev) == outcome(recipe, dev) == expected
    if fast.try_move(build(recipe), dev) is not fast.DECLINED:
        assert outcome(recipe, lambda x: fast.try_move(x, dev)) == expected


@settings(max_examples=100)
@given(RECIPES)
def test_both_walks_ask_a_function_the_same_and_agree(wide, recipe):
    def asked(move):
        paths = []
        dev = wide.with_options(skip=lambda path, leaf: paths.append(path) or len(paths) % 2)
        return outcome(recipe, lambda x: move(x, dev)), paths

    assert asked(lambda x, dev: x | dev) == asked(move_generally)


@pytest.mark.parametrize("leaf", LEAVES)
def test_a_device_that_has_seen_plain_data_is_not_misled(leaf):
    dev = md.cpu_device(dtype="float16", library="torch")
    [LEAVES[name]() for name in ("float", "integer", "double", "numpy")] | dev
    swapped = np.ones(2, ">f4")
    assert (swapped | dev).tolist() == (swapped | dev).tolist() == [1, 1]
    for recipe in (leaf, ("shared", [leaf]), ("pair", [leaf]), ("dict", [leaf, "float"])):
        assert outcome(recipe, dev) == outcome(recipe, lambda x: move_generally(x, dev))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers trace less Python")
class TestCompiled:
    def agrees(self, recipe, dev):
        assert outcome(recipe, compiled(lambda x: x | dev)) == outcome(recipe, dev)
        x = build(recipe) | dev
        assert compiled(lambda x: md.get_device(x))(x) == md.get_device(x)

    @pytest.mark.slow
    @settings(max_examples=30)
    @given(RECIPES)
    def test_any_structure(self, wide, recipe):
        self.agrees(recipe, wide)

    @pytest.mark.slow
    @pytest.mark.parametrize(
        "recipe", [*LEAVES, *((name, ["float"]) for name in CONTAINERS)], ids=str
    )
    def test_each_kind(self, wide, recipe):
        self.agrees(recipe, wide)

    def test_a_graph_is_not_reused_for_other_sharing(self):
        move, row = compiled(lambda x: x | HALF), [torch.ones(1)]
        apart, shared = move([row[:], row[:]]), move([row, row])
        assert (apart[0] is apart[1], shared[0] is shared[1]) == (False, True)

    def test_what_needs_no_break_makes_none(self):
        def function(x, weight):
            out = {"a": x, "b": x, "row": x[0]} | HALF
            return out["a"] is out["b"], out["row"], (weight | md.get_device(x)) is weight

        result = compiled(function, fullgraph=True)(torch.ones(2, 2), nn.Parameter(torch.ones(1)))
        assert (result[0], result[1].dtype, result[2]) == (True, torch.float16, True)

    def test_a_loader_a_cycle_and_a_registered_class(self):
        class Loader:
            def __iter__(self):
                yield torch.ones(1)

        pinned = type("Pinned", (torch.Tensor,), {})
        md.register_leaf(pinned)
        cycle = [torch.ones(1), torch.ones(1).as_subclass(pinned)]
        cycle.append(cycle)
        assert isinstance(compiled(lambda x: x | HALF)(Loader()), md.DeviceIterator)
        out = compiled(lambda x: x | HALF)(cycle)
        assert (out[0].dtype, out[1] is cycle[1], out[2] is out) == (torch.float16, True, True)


def test_the_order_of_the_leaves_does_not_matter():
    for order in (1, -1):
        assert ([measured(), measured("m")][::order] | HALF)[::order][1].unit == "m"
