"""The simulator beside what torch says of a Mac: its table, its lists of failures, its binary."""

import ast
import inspect
import itertools
import re
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from support import ROOT, need, succeed
from torch.testing._internal import common_mps
from torch.testing._internal.common_methods_invocations import op_db

from mldevices.sim.metal import texts
from mldevices.sim.metal.operators import on_a_mac

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("key", ["MPS", "SparseMPS", "SparseCsrMPS"])
def test_the_table_is_read_as_a_parser_of_yaml_reads_it(key):
    path = Path(need("torchgen").__file__).with_name("packaged") / "ATen/native"
    yaml = need("yaml")
    entries = yaml.load((path / "native_functions.yaml").read_text(), yaml.CSafeLoader)
    entries = {entry["func"].partition("(")[0]: entry for entry in entries}

    def has(entry):
        delegate = key == "MPS" and entries.get(entry.get("structured_delegate"))
        own = any(key in keys.split(", ") for keys in entry.get("dispatch", ()))
        return own or (delegate and has(delegate))

    assert on_a_mac(key) == {f"aten::{name}" for name, entry in entries.items() if has(entry)}


def unimplemented():
    """Return the operators that torch's tests expect a Mac to refuse in float32."""
    for node in ast.walk(ast.parse(inspect.getsource(common_mps))):
        if isinstance(node, ast.AnnAssign) and node.target.id == "UNIMPLEMENTED_XFAILLIST":
            table = eval(ast.unparse(node.value), {"torch": torch})
    return {name for name, dtypes in table.items() if dtypes is None or torch.float32 in dtypes}


def is_refused(info):
    try:
        for sample in itertools.islice(
            info.sample_inputs_func(info, "mps", torch.float32, False), 60
        ):
            info(sample.input, *sample.args, **sample.kwargs)
    except (RuntimeError, TypeError):
        return True
    return False


def test_it_refuses_the_operators_that_torch_expects_a_mac_to():
    infos = {
        info.name + info.variant_test_name: info
        for info in op_db
        if torch.float32 in info.supported_dtypes("mps") and "jiterator" not in info.name
    }
    refused = {name for name, info in infos.items() if is_refused(info)}
    listed = unimplemented() & infos.keys()
    assert len(infos) > 600 and len(listed) > 40
    # torch marks these as failing too, but in their own entries or in another list.
    assert {name.rpartition(".")[2] for name in refused - listed} == {
        "channel_shuffle",
        "matrix_rank",
        "scaled_dot_product_attention",
    }
    assert listed - refused == {"log_softmaxwith_dtype", "masked.median", "svd_lowrank"}


def test_each_text_is_in_the_wheel_for_macos():
    succeed(
        *(sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"),
        *("--platform", "macosx_14_0_arm64", f"torch=={torch.__version__}"),
        timeout=900,
    )
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        binary = wheel.read("torch/lib/libtorch_cpu.dylib")

    strings = set(re.findall(rb"[ -~]{7,}", binary))
    text_of_all = b"\0".join(text for text in strings if b" " in text)

    def is_there(part):
        """torch joins a message from several strings."""
        ends = (end for end in range(len(part) - 1, 7, -1) if part[:end] in strings)
        return part in text_of_all or any(is_there(part[end:]) for end in ends)

    named = {name: text for name, text in vars(texts).items() if name[0].isupper()}
    named["DISTRIBUTED"] = texts.DISTRIBUTED.replace("the MPS device", "{}")
    found = {
        name: all(is_there(part.encode()) for part in text.split("{}"))
        for name, text in named.items()
    }
    assert found == {name: texts.is_in(torch.__version__, text) for name, text in named.items()}

    runtime = (
        (ROOT / "mldevices" / "sim" / "runtime.cpp").read_text().replace('"\n              "', "")
    )
    for part in (
        "MPS backend out of memory (MPS allocated: ",
        ", other allocations: ",
        ", max allowed: ",
        "). Tried to allocate ",
        " pool. Use PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0 to disable upper limit for memory "
        "allocations (may cause system failure).",
        "Invalid buffer size: ",
        "RNG state is wrong size",
    ):
        assert part in runtime and part.encode() in binary
