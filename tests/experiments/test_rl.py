import json
import random
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary
from helpers import MLP
from torch.testing import assert_close

import cambium
from cambium import CambiumError
from cambium.experiments.rl import environments
from cambium.experiments.rl.agent import Agent
from cambium.experiments.rl.environments import Spaces
from cambium.experiments.rl.options import Task

PPO = {"n_envs": 4, "n_steps": 16, "batch_size": 64, "n_epochs": 4, "learning_rate": 3e-3}
PPO |= {"ent_coef": 0.3}  # a policy that is sure of itself never finds the opposite task


class Sign(gymnasium.Env):
    """One step: name the sign of the first value, or its opposite. The second says which."""

    observation_space, action_space = Box(-9, 9, (2,)), Discrete(2)

    def __init__(self, opposite=False):
        self.opposite = opposite

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1, 1])
        return np.float32([self.sign, 0.5 + self.opposite]), {}

    def step(self, action):
        right = (action == (self.sign > 0)) != self.opposite
        return np.zeros(2, np.float32), float(right), True, False, {}


SIGNS = [Sign, {"env": Sign, "arguments": {"opposite": True}}]


def run(**options):
    usual = {"tasks": SIGNS, "steps": 128, "test_episodes": 16, "ppo": PPO, "progress": False}
    return cambium.rl(**usual | options)


def test_learning_leaves_the_programs_generators_and_flags_alone(monkeypatch):
    def state():
        numpy_state = np.random.get_state()[1].tolist()
        cudnn = torch.backends.cudnn
        flags = (cudnn.deterministic, cudnn.benchmark)
        return random.getstate(), numpy_state, torch.get_rng_state().tolist(), flags

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    before = state()
    run(method="finetune", steps=64)
    assert state() == before


@pytest.mark.parametrize(
    ("method", "settings", "final"),
    [("finetune", {}, [0, 1]), ("der-dark", {}, [1]), ("ewc", {"strength": 1e6}, [1])],
)
def test_what_each_method_keeps_of_a_task_that_the_next_contradicts(method, settings, final):
    result = run(method=method, settings=settings, steps=1600, best_reward=1)
    matrix = result.reward_matrix
    assert (matrix[0][0], matrix[1][: len(final)]) == (1, final)
    assert (result.forgetting, result.kept[0]) == (1 - final[0], final[0])
    online = np.mean([np.mean(stage.episodes, 0)[1] for stage in result.stages])
    assert result.score == pytest.approx(0.3 * online + 0.4 * np.mean(matrix[1]) + 0.3)


def test_dark_replay_adds_the_gradient_of_its_two_distances(tmp_path):
    run(out=tmp_path, settings={"memory_size": 50, "alpha": 2, "beta": 3})
    agent = cambium.load_agent(tmp_path / "agent.safetensors")
    policy, stored = agent.policy, agent.method.memory.at(torch.arange(50))
    assert set(stored["observations"][:, 1].tolist()) == {0.5, 1.5}
    logits = policy.action_net(policy.mlp_extractor.forward_actor(stored["observations"]))
    values = policy.predict_values(stored["observations"])
    loss = (
        2 * ((logits - stored["logits"]) ** 2).mean()
        + 3 * ((values - stored["values"]) ** 2).mean()
    )
    expected = torch.autograd.grad(loss, list(policy.parameters()))
    agent.method.pull(policy, np.random.default_rng(0))
    assert_close([weight.grad for weight in policy.parameters()], list(expected))


@pytest.mark.parametrize("method", ["ewc", "der-dark"])
def test_an_interrupted_run_resumes_and_a_saved_agent_goes_on_alike(method, tmp_path, monkeypatch):
    whole, learn = run(method=method, out=tmp_path / "a"), Agent.learn

    def once(agent, *arguments):
        if agent.definition.tasks_learnt:
            raise KeyboardInterrupt
        return learn(agent, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Agent, "learn", once)
        run(method=method, out=tmp_path / "b")
    with pytest.raises(CambiumError, match="other settings"):
        run(method=method, out=tmp_path / "b", steps=5)
    assert run(method=method, out=tmp_path / "b").stages[1].episodes == whole.stages[1].episodes
    first, second = (cambium.load_agent(tmp_path / name / "agent.safetensors") for name in "ab")
    assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)
    assert [first.evaluate(task, 16) for task in SIGNS] == whole.reward_matrix[-1]
    assert first.act(first.environment(Sign).reset()[0]) in (0, 1)


def test_the_schedule_changes_what_cartpole_derives():
    heavy = environments.make_env(environments.cartpole_schedule()[2])
    assert heavy.spec.max_episode_steps == 200
    assert (heavy.unwrapped.total_mass, heavy.unwrapped.polemass_length) == pytest.approx(
        (1.354 + 0.13351, 0.13351 * 0.6462)
    )


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "MountainCar-v0", "Acrobot-v1"])
def test_a_generated_schedule_varies_each_attribute_by_a_fifth(name):
    first, *others = environments.varied(Task(env=name), (), 500, seed=1)
    usual = environments.make_env(first).unwrapped
    factors = np.array(
        [[v / getattr(usual, key) for key, v in task.attributes.items()] for task in others]
    )
    assert not first.attributes
    assert (factors.mean(), factors.std()) == pytest.approx((1, 0.2), abs=0.02)
    assert abs(np.corrcoef(factors.T)[0, 1]) < 0.15


def test_unlike_environments_share_one_agents_spaces():
    listed = [Task(env="CartPole-v1", offset=[5]), Task(env="Acrobot-v1")]
    spaces = Spaces.of(listed)
    ours, plain = spaces.environment(listed[0]), gymnasium.make("CartPole-v1")
    ours.reset(seed=3), plain.reset(seed=3)
    assert (spaces.observation, spaces.actions) == ((6,), 3)
    assert ours.step(2)[0] == pytest.approx([*(plain.step(0)[0] + [5, 0, 0, 0]), 0, 0])


class Picture(Sign):
    observation_space = Box(0, 255, (40, 48, 3), np.uint8)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.full((40, 48, 3), 100 + 99 * self.sign, np.uint8), {}

    def step(self, action):
        return np.zeros((40, 48, 3), np.uint8), *super().step(action)[1:]


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"tasks": [Picture] * 2}, [3, 40, 48]),
        ({"tasks": [{"env": "CartPole-v1", "max_steps": 3}] * 2, "pixels": True}, [4, 64, 64]),
        ({"tasks": None, "vary": {"env": "Pendulum-v1", "max_steps": 8}, "stages": 2}, [3]),
    ],
)
@pytest.mark.parametrize("method", ["ewc", "der-dark"])
def test_pixels_and_continuous_actions(options, shape, method):
    small = {"n_envs": 2, "n_steps": 8, "batch_size": 16, "n_epochs": 2}
    result = run(method=method, **options, steps=16, test_episodes=2, ppo=small)
    assert result.settings["spaces"]["observation"] == shape
    assert not result.stages[0].losses
    assert min(values[0] for values in result.stages[1].losses.values()) > 0


class Switches(Sign):
    action_space = MultiBinary(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": ["CartPol-v1"]}, "Cannot make"),
        ({"tasks": ["CartPole-v1", "Pendulum-v1"]}, "One agent cannot serve"),
        ({"tasks": [Sign, Picture]}, "One agent cannot serve"),
        ({"tasks": [Switches]}, "not choices"),
        (
            {"tasks": [{"env": "CartPole-v1", "attributes": {"gravty": 1}}]},
            "Did you mean 'gravity'",
        ),
        ({"method": "er"}, "one of finetune"),
        ({"ppo": {"gama": 1}}, "Did you mean 'gamma'"),
    ],
)
def test_what_cannot_run_is_refused(options, message):
    with pytest.raises(CambiumError, match=message):
        run(**options)


def test_both_tracks_give_the_overall_score(cli, digit_folders):
    short = ["--env", "CartPole-v1", "--env", "CartPole-v1", "--steps", 9, "--test-episodes", 2]
    status, output = cli("rl", *short, "--seed", "1,2", "--out", "agents")
    assert (status, output.count("CL score")) == (0, 2)
    assert Path("agents/seed-2/rewards.png").exists()
    online = ["--method", "der-dark", "--backbone", MLP, "--boundaries", "given"]
    assert cli("run", "--data", digit_folders, *online, "--out", "images")[0] == 0
    first, second, images = (
        json.loads(Path(name, "results.json").read_text())
        for name in ("agents/seed-1", "agents/seed-2", "images")
    )
    found = json.loads(cli("challenge", "images", "agents", "--format", "json")[1])
    assert first["settings"]["best_reward"] == 500
    assert found["overall"] == pytest.approx(
        (images["challenge"]["score"] + (first["score"] + second["score"]) / 2) / 2
    )
    assert "both tracks" in cli("challenge", "agents")[0]
    with pytest.raises(CambiumError, match="not an agent"):
        cambium.load_agent("images/results.json")
