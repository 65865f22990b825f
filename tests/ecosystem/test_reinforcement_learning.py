"""TorchRL and Stable-Baselines3."""

import numpy as np
import pytest
from support import need
from support.twins import agree, trained

import mldevices as md

torch = need("torch")
nn = torch.nn


def test_torchrl(way):
    rl, td = need("torchrl.modules"), need("tensordict")

    def make():
        head = td.nn.NormalParamExtractor()
        net = td.nn.TensorDictModule(nn.Sequential(nn.Linear(3, 4), head), ["x"], ["loc", "scale"])
        spec = need("torchrl.data").Bounded(-1, 1, (2,))
        return rl.ProbabilisticActor(
            net, in_keys=["loc", "scale"], spec=spec, distribution_class=rl.TanhNormal
        )

    def use(actor):
        batch = td.TensorDict(x=way(torch.rand(5, 3)), batch_size=[5])
        return trained(actor, actor.get_dist(batch).deterministic_sample.sum())

    agree(make, use, way, own=lambda actor: actor.to(way.dtype or way.device))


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
