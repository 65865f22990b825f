"""GPU bugs that public packages have had and fixed. Both releases are installed and run."""

import functools
import json
import sys

import pytest
from support import succeed

KORNIA = "kornia==0.8.0", "kornia==0.9.2"
# The release with the bug, one without it, and a use in which `d` is the device.
BUGS = {
    "SSIM's uniform kernel": (
        "torchmetrics==0.9.2",
        "torchmetrics==0.9.3",
        "ssim = torchmetrics.functional.structural_similarity_index_measure\n"
        "ssim(*torch.rand(2, 1, 1, 16, 16, device=d), gaussian_kernel=False)",
    ),
    "weighted AUROC with an absent class": (
        "torchmetrics==0.6.0",
        "torchmetrics==0.9.3",
        "scores, y = torch.rand(4, 3, device=d), torch.tensor([0, 1, 0, 1], device=d)\n"
        "torchmetrics.functional.auroc(scores, y, 3, average='weighted')",
    ),
    "BootStrapper's indices": (
        "torchmetrics==0.5.0",
        "torchmetrics==0.9.3",
        "metric = torchmetrics.BootStrapper(torchmetrics.MeanSquaredError()).to(d)\n"
        "metric.update(*torch.rand(2, 99, device=d))",
    ),
    "bbox_to_mask3d": (
        *KORNIA,
        "boxes = kornia.geometry.bbox_generator3d(*torch.ones(6, 1, device=d))\n"
        "kornia.geometry.bbox_to_mask3d(boxes, (4, 4, 4))",
    ),
    "get_shear_matrix2d": (
        *KORNIA,
        "kornia.geometry.get_shear_matrix2d(torch.ones(1, 2, device=d), torch.ones(1, device=d))",
    ),
    "get_shear_matrix3d": (
        *KORNIA,
        "kornia.geometry.get_shear_matrix3d(torch.ones(1, 3, device=d), torch.ones(1, device=d))",
    ),
    "RandomShear": (
        *KORNIA,
        "shear = kornia.augmentation.RandomShear((-15.0, 20.0), p=1.0).to(d)\n"
        "shear(torch.rand(1, 1, 3, 3, device=d))",
    ),
    "ApplyColorMap": (
        *KORNIA,
        "paint = kornia.color.ApplyColorMap(kornia.color.ColorMap('autumn')).to(d)\n"
        "paint(torch.rand(1, 1, 2, 2, device=d))",
    ),
    "Se3's rotation": (*KORNIA, "kornia.geometry.liegroup.Se3.identity().to(d).matrix()"),
    "Se2's adjoint": (*KORNIA, "kornia.geometry.liegroup.Se2.identity().to(d).adjoint()"),
}
RUNNER = """
import importlib, json, sys, traceback, torch
folder, package, uses = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
sys.path.insert(0, folder)
names = {"torch": torch, package: importlib.import_module(package)}
assert names[package].__file__.startswith(folder)

def outcome(use, device):
    try:
        exec(use, {**names, "d": device})
    except Exception as error:
        return [traceback.extract_tb(error.__traceback__)[-1].filename, str(error)]

print(json.dumps({use: [outcome(use, "cpu"), outcome(use, "cuda")] for use in uses}))
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    @functools.cache
    def of(release):
        folder = tmp_path_factory.mktemp("release")
        # Older releases of torchmetrics import pkg_resources, and pyDeprecate.
        needs = ["setuptools==75.8.0", "pyDeprecate==0.3.2"] if "torchmetrics==0" in release else []
        install = ["-m", "pip", "install", "--no-deps", "--no-compile", "--target", folder]
        succeed(sys.executable, *install, release, *needs)
        uses = [use for *releases, use in BUGS.values() if release in releases]
        script = [sys.executable, "-c", RUNNER, folder, release.partition("=")[0], json.dumps(uses)]
        return json.loads(succeed(sys.executable, "-m", "mldevices", "sim", "--", *script))

    return of


@pytest.mark.parametrize("bug", BUGS)
def test_caught_in_the_release_with_it_and_quiet_in_the_one_without(bug, outcomes):
    buggy, fixed, use = BUGS[bug]
    assert outcomes(fixed)[use] == [None, None]
    on_cpu, on_cuda = outcomes(buggy)[use]
    assert on_cpu is None
    assert f"/{buggy.partition('=')[0]}/" in on_cuda[0] and "cuda:0" in on_cuda[1]
