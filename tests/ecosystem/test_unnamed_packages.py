"""Packages that the catalog says nothing of. Diffrax and NumPyro are with those on JAX."""

import numpy as np
import pytest
from support import missing, need
from support.twins import agree, assert_close, fresh, moved, plain, trained

import mldevices as md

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


@pytest.mark.parametrize("name", ["PPO", "SAC"])
def test_a_whole_agent_goes_to_the_cpu_and_back_and_trains(name):
    def learned(trip):
        how = {"n_steps": 8, "batch_size": 4} if name == "PPO" else {"learning_starts": 4}
        algorithm = getattr(need("stable_baselines3"), name)
        agent = algorithm("MlpPolicy", "Pendulum-v1", device="sim:0", seed=0, **how).learn(8)
        for spec in trip:
            agent = agent | md.as_device(spec)
            assert agent.device == md.get_device(agent) == torch.device(spec)
            if spec == "cpu":
                buffer = agent.rollout_buffer if name == "PPO" else agent.replay_buffer
                assert (buffer.device, type(buffer.rewards)) == (agent.device, np.ndarray)
        return agent.learn(8, reset_num_timesteps=False).policy.parameters_to_vector().tolist()

    assert learned(["cpu", "sim:0"]) == learned([])
    assert len(learned(["cpu"])) > 0


def test_opacus(way):
    opacus = need("opacus")

    def make():
        module = opacus.GradSampleModule(torch.nn.Linear(2, 3))
        sgd = torch.optim.SGD(module.parameters(), 0.1)
        private = opacus.optimizers.DPOptimizer(
            sgd, noise_multiplier=0, max_grad_norm=1, expected_batch_size=4
        )
        return module, private

    def use(pair):
        module, optimizer = pair
        module(way(torch.rand(4, 2))).square().sum().backward()
        optimizer.step()
        return [(p, p.grad_sample) for p in module.parameters()]

    agree(make, use, way, own=lambda pair: (way(pair[0]), pair[1]))


def test_e3nn(way):
    o3, gated = need("e3nn.o3"), need("e3nn.nn")

    def make():
        product = o3.FullyConnectedTensorProduct("0e + 1o", "1o", "2x0e + 1o")
        return torch.nn.ModuleList(
            [product, gated.Gate("0e", [torch.tanh], "0e", [torch.sigmoid], "1o")]
        )

    def use(layers):
        product, gate = layers
        return trained(layers, gate(product(way(torch.rand(3, 4)), way(torch.rand(3, 3)))).sum())

    agree(make, use, way)


def test_botorch(way):
    botorch = need("botorch")

    def make():
        x = torch.rand(5, 2)
        scaling = botorch.models.transforms.Normalize(2)
        model = botorch.models.SingleTaskGP(x, x.sum(1, keepdim=True), input_transform=scaling)
        return botorch.acquisition.UpperConfidenceBound(model.eval(), 0.2)

    def use(acquisition):
        x = way(torch.rand(3, 1, 2)).requires_grad_()
        value = acquisition(x)
        return value, torch.autograd.grad(value.sum(), x)

    agree(make, use, way)
    # `train` brings back the unscaled inputs, which its own `.to` leaves behind.
    (inputs,) = moved(make, way.dev).model.train().train_inputs
    assert_close(plain(inputs), plain(way(fresh(make).model.train().train_inputs[0])))


def test_keras(way, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    keras = need("keras")

    def make():
        keras.utils.set_random_seed(0)
        layers = keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dense(1)
        return keras.Sequential([keras.Input((2,)), *layers])

    def use(model):
        with keras.device(way.device):
            loss = model(way(torch.rand(3, 2)), training=True).square().sum()
        loss.backward()
        return loss, [(w.value, w.value.grad) for w in model.weights], model.get_weights()

    agree(make, use, way)
