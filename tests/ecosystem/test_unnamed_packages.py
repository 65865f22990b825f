"""Packages that the catalog says nothing of. Diffrax is with the other JAX packages."""

import numpy as np
import pytest
from support import missing, need
from support.twins import agree, trained

torch = need("torch")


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


def test_pyro(way):
    pyro = need("pyro")

    def make():
        pyro.clear_param_store()
        module = pyro.nn.PyroModule[torch.nn.Linear](2, 1)
        module.noise = pyro.nn.PyroParam(torch.ones(1), pyro.distributions.constraints.positive)
        return module

    def use(module):
        x = way(torch.rand(3, 2))
        return trained(module, pyro.distributions.Normal(module(x), module.noise).log_prob(x).sum())

    agree(make, use, way)


@pytest.mark.model
def test_sentence_transformers(way):
    def make():
        try:
            return need("sentence_transformers").SentenceTransformer(
                "sentence-transformers/all-MiniLM-L6-v2",
                device="cpu",
                model_kwargs={"attn_implementation": "eager"},
            )
        except OSError as error:
            missing("models", f"MiniLM could not be downloaded: {error}")

    agree(make, lambda model: (model.encode(["a cat"], convert_to_tensor=True), model.device), way)


def test_stable_baselines3(way):
    def make():
        return (
            need("stable_baselines3").PPO("MlpPolicy", "Pendulum-v1", device="cpu", seed=0).policy
        )

    def use(policy):
        if way.dtype:  # It makes its observations float32 itself.
            value = policy.value_net(policy.mlp_extractor.forward_critic(way(torch.ones(1, 3))))
            return (
                trained(policy, value.sum()),
                policy.action_space.sample(),
                policy.action_space.low.dtype,
            )
        return policy.predict(np.ones(3, "float32"), deterministic=True)[0], policy.device

    agree(make, use, way)
