"""MONAI, Kornia and MMEngine."""

from support import need
from support.twins import agree

import mldevices as md

torch = need("torch")


def test_monai(way):
    monai = need("monai")

    def make():
        affine = torch.diag(torch.tensor([0.1, 0.2, 1], dtype=torch.float64))
        return monai.data.MetaTensor(torch.rand(1, 4, 4), affine, {"name": "scan"})

    def use(image):
        flipped = monai.transforms.Flip(0)(image)
        return type(flipped), flipped.as_tensor(), flipped.affine, image.meta["name"], image.pixdim

    agree(make, use, way)
    half = make() | md.cpu_device(dtype="float16")
    half.meta["name"] = "other"
    assert (half.dtype, half.affine.dtype) == (torch.float16, torch.float64)


def test_kornia(way):
    kornia = need("kornia")

    def make():
        augment = kornia.augmentation
        steps = (
            augment.RandomHorizontalFlip(p=1),
            augment.RandomBrightness(p=1),
            augment.Normalize(0.5, 0.25),
        )
        return torch.nn.Sequential(*steps, kornia.filters.GaussianBlur2d(3, (1, 1)))

    agree(make, lambda steps: steps(way(torch.rand(2, 3, 4, 4))), way)


def test_a_field_that_is_added_to_an_mmengine_sample_is_not_its_sources(way):
    source = need("mmengine.structures").BaseDataElement(metainfo={"id": 1}, boxes=torch.ones(2))
    out = source | way.dev
    out.scores = way(torch.ones(1))
    assert [name for name, _ in source.items()] == ["boxes"]
    assert sorted(name for name, _ in out.items()) == ["boxes", "scores"]
    assert (out.boxes + out.scores).tolist() == [2, 2]
