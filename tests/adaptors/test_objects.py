"""Objects with weak references, finalizers and their own copies; `register_fields` and `strict`."""

import gc
import queue
import shutil
import types
import weakref

import numpy as np
import pytest
from support import dtype_of, need

import mldevices as md

HALF = md.cpu_device(dtype="float16")


class Holder:
    def __init__(self, **state):
        vars(self).update(state)

    def itself(self):
        return self


@pytest.mark.parametrize(
    ("refer", "follow"),
    [
        (weakref.ref, lambda ref: ref()),
        (weakref.proxy, lambda proxy: proxy.itself()),
        (lambda x: weakref.WeakMethod(x.itself), lambda ref: ref()()),
    ],
    ids=["ref", "proxy", "method"],
)
def test_a_weak_reference_points_at_the_copy(refer, follow):
    source = Holder(store=Holder(x=np.ones(1)), empty=Holder())
    source.store.parent = source.empty.parent = refer(source)
    out = source | HALF
    assert follow(source.store.parent) is source
    del source
    gc.collect()
    assert follow(out.store.parent) is follow(out.empty.parent) is out


def test_a_weak_reference_is_not_followed():
    outside = Holder(x=np.ones(1))
    assert (Holder(x=np.ones(1), ref=weakref.ref(outside)) | HALF).ref() is outside


@pytest.mark.parametrize("how", ["__del__", "finalize"])
def test_no_finalizer_runs_twice(tmp_path, how):
    class Scratch(Holder):
        def __del__(self):
            shutil.rmtree(folder)

    (folder := tmp_path / "scratch").mkdir()
    source = (Scratch if how == "__del__" else Holder)(x=np.ones(1))
    if how == "finalize":
        weakref.finalize(source, shutil.rmtree, folder)
    assert ([source, np.ones(1)] | HALF)[0] is source
    gc.collect()
    assert folder.exists()
    assert "finalizer" in md.describe(source).left_alone[0].why


def test_a_class_makes_its_own_copy():
    class Numbered(Holder):
        def __copy__(self):
            return Numbered(**vars(self) | {"number": self.number + 1})

    out = Numbered(x=np.ones(1), number=1) | HALF
    assert (out.number, out.x.dtype) == (2, "float16")


def test_a_layer_with_no_arrays_is_copied_with_its_model():
    class Dense(Holder):
        pass

    class Dropout(Holder):
        pass

    source = Dense(w=np.ones(1), layers=[Dropout(on=True)], log=types.SimpleNamespace())
    out = source | HALF
    out.layers[0].on = False
    assert source.layers[0].on
    assert out.log is source.log


@pytest.mark.parametrize("kind", ["plain", "masked", "sparse"])
def test_a_subclass_keeps_its_class_and_unit_or_is_refused(kind):
    base = {"plain": np.ndarray, "masked": np.ma.MaskedArray}.get(kind)
    cls = type("Length", (base or need("scipy.sparse").csr_array,), {})
    x = np.eye(2).view(cls) if base else cls(np.eye(2))
    x.unit = "m"
    out = x | HALF.with_options(dtype="float32")
    assert (type(out), out.unit, out.dtype, out.sum()) == (cls, "m", "float32", 2)
    need("torch")
    with pytest.raises(md.DeviceError, match="unit"):
        x | md.cpu_device(library="torch")


def test_registered_fields(dev):
    class Scan(Holder):
        pass

    class Slice(Scan):
        pass

    md.register_fields(Scan, keep_dtype="affine")
    md.register_fields(Scan, keep_on_host=["lengths"])
    ones = lambda: np.ones(2, "float32")  # noqa: E731
    source = Slice(x=ones(), affine={"matrix": ones()}, lengths=[ones()])
    out = source | dev.with_options(dtype="float16", strict=True)
    assert (dtype_of(out.x), dtype_of(out.affine["matrix"])) == ("float16", "float32")
    assert out.lengths[0] is source.lengths[0]
    assert md.get_device(out) == md.get_device(out.affine) == dev


@pytest.mark.parametrize("arguments", [(Holder(),), (dict, "x"), (Holder, [1]), (Holder, 5)])
def test_bad_fields_are_refused(arguments):
    with pytest.raises(md.DeviceError):
        md.register_fields(*arguments)


def test_strict_refuses_to_make_a_value_infinite(source):
    strict = source.with_options(dtype="float16", strict=True)
    with pytest.raises(md.DeviceError, match=r"x\['big'\].*not be finite"):
        {"big": np.float32([1, -1e6]) | source} | strict
    fine = np.float32([65519, np.inf, np.nan]) | source | strict
    assert str((fine | md.cpu_device(library="numpy")).tolist()) == "[65504.0, inf, nan]"


def test_strict_refuses_to_leave_an_array_behind():
    waiting, strict = queue.Queue(), HALF.with_options(strict=True)
    assert ({"jobs": waiting} | strict)["jobs"] is waiting
    waiting.put(np.ones(1, "float16"))
    assert ({"jobs": waiting} | strict)["jobs"] is waiting
    waiting.put(np.ones(1))
    with pytest.raises(md.DeviceError, match=r"x\['jobs'\] \(Queue\).*left behind"):
        {"jobs": waiting} | strict
    assert ([waiting] | strict.with_options(skip=lambda path, leaf: True))[0] is waiting
