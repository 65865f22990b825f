"""The simulator's rules, beside torch's own tables and its real CUDA build."""

import itertools
import json
import re
import sys
from pathlib import Path

import pytest
from support import ROOT, need, succeed

pytestmark = pytest.mark.standin
STRAYS = ROOT / "tests" / "support" / "strays.py"


def test_a_tensor_that_is_left_on_the_host_is_judged_as_real_torch_judges_it():
    succeed(sys.executable, STRAYS, "real.json", "oracle", timeout=900)
    simulated = [sys.executable, "-m", "mldevices", "sim", "--", sys.executable, STRAYS, "sim.json"]
    succeed(*simulated, env={"LD_PRELOAD": "", "LD_LIBRARY_PATH": ""}, timeout=900)
    real, ours = (json.loads(Path(f"{n}.json").read_text())["errors"] for n in ("real", "sim"))
    assert real.keys() == ours.keys() and len(real) > 5000
    assert 0.5 < sum(map(bool, real.values())) / len(real) < 0.9
    differing = [case for case in real if bool(real[case]) != bool(ours[case])]
    assert len(differing) <= len(real) / 100
    manual = (ROOT / "docs" / "simulator.md").read_text()
    names = {case.partition(" |")[0].rpartition(".")[2] for case in differing}
    assert [name for name in names if f"`{name}`" not in manual] == []


def operators():
    """Return, by name, the text of each overload in torch's table."""
    home = Path(need("torchgen").__file__).parent
    table = (home / "packaged/ATen/native/native_functions.yaml").read_text()
    found = {}
    for entry in table.split("\n- func: ")[1:]:
        name = re.match(r"\w+", entry)[0]
        found.setdefault(name if name.endswith("__") else name.rstrip("_"), []).append(entry)
    return found


def test_each_name_is_an_operator_and_only_unchecked_ones_take_host_tensors():
    from mldevices.sim.metal.rules import MetalRules
    from mldevices.sim.profiles import PROFILES
    from mldevices.sim.torch import rules

    known = operators()
    allowing = {*rules.HOST_SCALARS, *rules.ON_HOST}
    checks = {*rules.Rules(PROFILES["cuda"]).checks, *MetalRules(PROFILES["metal"]).checks}
    assert {*checks, *allowing, *rules.ONLY_ON_CUDA} <= known.keys()
    # Unless the table says otherwise, torch checks all of a CUDA kernel's tensors.
    checked = [
        name
        for name in allowing
        if all("device_check: NoCheck" not in text and "CUDA" in text for text in known[name])
    ]
    assert checked == []


@pytest.mark.parametrize(("like", "capability"), [("t4", "75"), ("cuda", "80"), ("h100", "90")])
def test_attention_gets_the_kernels_that_real_torch_would_choose(like, capability):
    script = (sys.executable, "-W", "ignore", ROOT / "tests" / "support" / "attention.py")
    simulated = (sys.executable, "-m", "mldevices", "sim", "--like", like, "--", *script)
    real = json.loads(succeed(*script, env={"STANDIN_CAPABILITY": capability}))
    ours = json.loads(succeed(*simulated, env={"LD_PRELOAD": "", "LD_LIBRARY_PATH": ""}))
    flash = [0] if like == "t4" else [0, 1]
    assert {tuple(answers) for answers in real.values()} == {*itertools.product(flash, [0, 1])}
    assert {case: real[case] for case in real if ours[case] != real[case]} == {}
