"""GPU bugs that public packages have had and fixed. Both releases are installed, and run as they are."""

import functools
import json
import sys

import pytest
from support import succeed

SSIM = "torchmetrics.functional.structural_similarity_index_measure"
# The release with the bug, one without it, and a use in which `d` is the device.
BUGS = {
    "SSIM's uniform kernel": (
        "torchmetrics==0.9.2",
        "torchmetrics==0.9.3",
        f"{SSIM}(*torch.rand(2, 1, 1, 16, 16, device=d), gaussian_kernel=False)",
    ),
    "weighted AUROC with an absent class": (
        "torchmetrics==0.6.0",
        "torchmetrics==0.9.3",
        "torchmetrics.functional.auroc(torch.rand(4, 3, device=d), torch.tensor([0, 1, 0, 1], device=d), 3, average='weighted')",
    ),
    "BootStrapper's indices": (
        "torchmetrics==0.5.0",
        "torchmetrics==0.9.3",
        "torchmetrics.BootStrapper(torchmetrics.MeanSquaredError()).to(d).update(*torch.rand(2, 99, device=d))",
    ),
    "PIT's table": (
        "torchmetrics==0.5.1",
        "torchmetrics==0.9.3",
        "f = torchmetrics.functional; (getattr(f, 'permutation_invariant_training', None) or f.pit)(*torch.rand(2, 2, 2, 8, device=d), lambda a, b: (a - b).mean(-1))",
    ),
    "MetricTracker's best": (
        "torchmetrics==0.7.3",
        "torchmetrics==0.9.3",
        "t = torchmetrics.MetricTracker(torchmetrics.MeanSquaredError()).to(d); t.increment(); t.update(*torch.rand(2, 4, device=d)); t.best_metric()",
    ),
    "_safe_divide": (
        "torchmetrics==1.4.0",
        "torchmetrics==1.4.1",
        "torchmetrics.functional.accuracy(*torch.ones(2, 4, device=d).long(), 'binary')",
    ),
    "a metric under a default device": (
        "torchmetrics==1.8.2",
        "torchmetrics==1.9.0",
        "torch.set_default_device(d); m = torchmetrics.MeanMetric(); torch.set_default_device(None); m.update(1.0); m.reset(); m.update(torch.ones(2, device=d))",
    ),
    "bbox_to_mask3d": (
        "kornia==0.8.0",
        "kornia==0.9.2",
        "g = kornia.geometry; g.bbox_to_mask3d(g.bbox_generator3d(*torch.ones(6, 1, device=d)), (4, 4, 4))",
    ),
    "get_shear_matrix2d": (
        "kornia==0.8.0",
        "kornia==0.9.2",
        "kornia.geometry.get_shear_matrix2d(torch.ones(1, 2, device=d), torch.ones(1, device=d))",
    ),
    "get_shear_matrix3d": (
        "kornia==0.8.0",
        "kornia==0.9.2",
        "kornia.geometry.get_shear_matrix3d(torch.ones(1, 3, device=d), torch.ones(1, device=d))",
    ),
    "RandomShear": (
        "kornia==0.8.0",
        "kornia==0.9.2",
        "kornia.augmentation.RandomShear((-15.0, 20.0), p=1.0).to(d)(torch.rand(1, 1, 3, 3, device=d))",
    ),
    "ApplyColorMap": (
        "kornia==0.8.0",
        "kornia==0.9.2",
        "c = kornia.color; c.ApplyColorMap(c.ColorMap('autumn')).to(d)(torch.rand(1, 1, 2, 2, device=d))",
    ),
    "Se3's rotation": (
        "kornia==0.8.0",
        "kornia==0.9.2",
        "kornia.geometry.liegroup.Se3.identity().to(d).matrix()",
    ),
    "Se2's adjoint": (
        "kornia==0.8.0",
        "kornia==0.9.2",
        "kornia.geometry.liegroup.Se2.identity().to(d).adjoint()",
    ),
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
