"""Tasks that were not made for a benchmark, learned with no flags."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers

import a2c_ppo_acktr as a2c
from a2c_ppo_acktr.core.types import ActionLayout, GroupSpec
from a2c_ppo_acktr.envs.actions import ActionCodec
from a2c_ppo_acktr.policy.action_scale import ActionScale
from tests.support.runs import episodes, progress, read_json, tiny_flags, tiny_run
from tests.support.tasks import ROUNDS, TASKS, Dial, Doors, Echo, Inbox


def learned(task, folder="run", **settings):
    """Return the evaluation after a few updates with the defaults."""
    sizes = {"num_env_steps": 2048, "num_steps": 32, "num_workers": 0, "save_dir": ""}
    a2c.train(a2c.Config(env_name=f"{TASKS}:{task}", log_dir=folder, **sizes | settings))
    return a2c.evaluate(folder, 16)


def exported(cli, **inputs):
    assert cli("export", "run", "--out", "policy.pt2")[0] == 0
    tensors = {name: torch.as_tensor(np.stack([value] * 2)) for name, value in inputs.items()}
    return torch.export.load("policy.pt2").module()(**tensors)["action"][0]


@pytest.mark.parametrize("seed", range(4))
def test_a_task_in_random_units_is_learned_as_well(seed):
    random = np.random.default_rng(seed)

    def unit(decades, most_shift):
        scale = 10 ** random.uniform(-decades, decades)
        return scale, scale * random.uniform(-most_shift, most_shift)

    units = {"action": unit(6, 100), "observation": unit(9, 1000), "reward": unit(9, 1)}
    units = units if seed else {}
    assert learned("Dial", env_kwargs=units, log_info="score:mean")["info/score"] > 0.85


def test_actions_reach_every_consumer_in_the_tasks_units(cli):
    tiny_run("run", env_name=f"{TASKS}:Dial", env_kwargs={"action": [7, 23]}, actor_gain=0.3)
    assert cli("record", "run", "--out", "demo.pt", "--episodes", 1)[0] == 0
    (episode,) = torch.load("demo.pt")["episodes"]
    policy, shown = a2c.load_policy("run"), episode["frames"]["vector"].numpy()
    assert 16 < policy(shown[0]) < 30 and policy.act(shown).std() > 0
    np.testing.assert_allclose(policy.act(shown), episode["actions"], rtol=1e-6)
    np.testing.assert_allclose(exported(cli, observation=shown[0]), policy(shown[0]), rtol=1e-6)
    elsewhere = a2c.evaluate("run", env_kwargs={"action": [1, 0]})
    assert elsewhere["returns"] == pytest.approx(a2c.evaluate("run")["returns"], rel=1e-5)


def test_only_finite_bounds_are_stretched():
    box = spaces.Box(np.float32([0, -2e9, 5, 3]), np.float32([10, 2e9, np.inf, 3]))
    space = spaces.Tuple([box, spaces.Discrete(4)])
    scale = ActionScale(GroupSpec(1, box, space, (), ActionLayout((4,), 4)), enabled=True)
    rows = torch.tensor([[2.0, 1, 1, 1, 0]])
    assert scale.to_env(rows).tolist() == [[2, 10, 1, 6, 3]]
    assert scale.to_policy(scale.to_env(rows)).equal(rows)


def test_equal_and_reversed_bounds_are_named(caplog):
    box = spaces.Box(np.float32([0, 1]), np.float32([2, 1]))
    ActionCodec(box).check_bounds()
    assert "bounds of action[1] are equal" in caplog.text
    with pytest.raises(a2c.UsageError, match="equal.*nothing to learn"):
        ActionCodec(spaces.Box(1, 1)).check_bounds()
    box.low[0] = 3
    with pytest.raises(a2c.UsageError, match=r"action\[0\] are reversed"):
        ActionCodec(box).check_bounds()


gymnasium.register("Doors-v0", Doors)


class TensorDoors:
    """``Doors``, for the tensor backend."""

    def __init__(self, num_envs, device):
        self.num_envs, self.device, one = num_envs, device, Doors()
        self.single_observation_space = one.observation_space
        self.single_action_space = one.action_space
        self.open = torch.arange(6) == torch.arange(num_envs)[:, None] % 6

    def reset(self, *, seed=None):
        bits = torch.zeros(self.num_envs, 1)
        return {"action_mask": self.open.to(torch.int8), "bit": bits}, {}

    def step(self, actions):
        assert self.open.gather(1, actions[:, None]).all(), "that door is shut"
        ended = torch.ones(self.num_envs, dtype=torch.bool)
        return self.reset()[0], ended.float(), ended, ~ended, {}


@pytest.mark.parametrize(
    ("backend", "name"), [("vector", f"{__name__}:Doors-v0"), ("tensor", f"{__name__}:TensorDoors")]
)
def test_a_batch_obeys_the_mask_in_its_observations(backend, name):
    assert tiny_run("run", env_backend=backend, env_name=name).mean_return > 0


def test_a_mask_in_the_observation_is_obeyed_everywhere(cli):
    status, _, err = cli("train", *tiny_flags(env_name=f"{TASKS}:Doors", log_dir="run"))
    assert status == 0 and "observation['action_mask']: the action mask" in err
    policy, bit = a2c.load_policy("run"), np.float32([1])
    masks = np.eye(6, dtype=np.int8)
    assert [policy({"action_mask": mask, "bit": bit}) for mask in masks] == list(range(6))
    assert exported(cli, observation_action_mask=masks[4], observation_bit=bit) == 4
    narrow = tiny_flags(env_name=f"{TASKS}:Doors", env_kwargs={"width": 5})
    status, _, err = cli("train", *narrow)
    assert status == 2 and "MultiBinary(5)" in err and "6 options" in err


def test_a_sequence_is_learned_from_and_one_too_long_is_named(cli):
    assert learned("Inbox")["mean_return"] == ROUNDS
    policy = a2c.load_policy("run")
    assert policy.observation_space == Inbox.observation_space
    assert policy.act([({"bit": 4},), ({"bit": 3}, {"bit": 4})]).tolist() == [1, 0]
    status, _, err = cli("train", *tiny_flags(env_name=f"{TASKS}:Inbox", max_items=2))
    assert status and "more than --max-items 2" in err


def test_an_encoder_embeds_the_raw_ids():
    assert learned("Words", encoder=f"{TASKS}:WordEncoder")["mean_return"] == ROUNDS


def test_a_network_gets_the_raw_observation():
    class Peeks(a2c.ActorCritic):
        def forward(self, inputs):
            return super().forward(inputs)._replace(values=inputs.raw["words"][:, 0].float())

    tiny_run("run", env_name=f"{TASKS}:Words", network=Peeks, value_loss_coef=0)
    seen = {"words": np.int64([7, 1, 2]), "counts": np.int8([1, 0, 0])}
    assert a2c.load_policy("run", network=Peeks).value(seen) == 7


class Film(Echo):
    observation_space = spaces.Dict(
        film=spaces.Box(0, 255, (2, 36, 36, 3), np.uint8), table=spaces.Box(0, 99, (5, 6, 7))
    )

    def observation(self):
        return {"film": np.full((2, 36, 36, 3), 255, np.uint8), "table": np.ones((5, 6, 7))}


def test_the_first_lines_say_how_each_part_was_read(cli):
    sizes = {"num_steps": 2, "num_env_steps": 8, "warmup_steps": 0, "engine": "torch"}
    _, _, err = cli("train", *tiny_flags(env_name=f"{__name__}:Film", log_dir="run", **sizes))
    assert "['film']: an image of 36x36, with 6 channel(s), stacked already" in err
    assert "['table']: 210 number(s); --image-keys would" in err
    assert read_json("run/run.json")["config"]["frame_stack"] == 1


def test_learn_goes_from_a_closure_to_a_policy():
    policy = a2c.learn(lambda: Dial(action=(5, 20)), 256, num_workers=0, preset="upstream")
    assert 15 <= policy(np.float32([1])) <= 25
    assert read_json(policy.run_dir / "summary.json")["env_steps"] == 240
    assert a2c.load_policy(policy.run_dir)(np.float32([1])) == policy(np.float32([1]))
    assert len(a2c.evaluate(policy, 2)["returns"]) == 2


class Season(Echo):
    """The bit lasts for an episode, so statistics that start afresh cannot tell what it is."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def deal(self):
        return self.observation() if self.round else super().deal()

    def observation(self):
        return np.float32([50 + self.bit])

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


def wrapped(**options):
    scored = wrappers.RecordEpisodeStatistics(Season(**options))
    return wrappers.NormalizeObservation(wrappers.TransformReward(scored, lambda x: 100 * x))


gymnasium.register("Wrapped-v0", wrapped, disable_env_checker=True)


@pytest.mark.parametrize("backend", ["gymnasium", "vector"])
def test_play_uses_the_wrappers_statistics_and_score(cli, backend):
    settings = {"env_backend": backend, "eval_interval": 4, "eval_episodes": 4, "num_steps": 32}
    policy = a2c.learn(f"{__name__}:Wrapped-v0", 2048, num_workers=0, **settings)
    run = policy.run_dir
    assert max(episodes(run))[0] == float(progress(run)[-1]["eval_return"]) == ROUNDS
    assert a2c.evaluate(run, 16)["returns"] == a2c.evaluate(policy, 16)["returns"] == [ROUNDS] * 16
    assert cli("record", run, "--out", "demo.pt", "--episodes", 4)[0] == 0
    for episode in torch.load("demo.pt")["episodes"]:
        seen = episode["frames"]["vector"]
        assert seen.std() == 0 and 0.7 < seen.abs().max() < 1.4
    out = cli("enjoy", run, "--video", "a.gif", "--episodes", 3)[1]
    assert out.count(f"return {ROUNDS}") == 3, out
