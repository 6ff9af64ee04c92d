"""A model with every kind of joint, and short ways to open tasks."""

from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from a2c_ppo_acktr import Config
from a2c_ppo_acktr.batched.physics import Plan, Task, jitter
from a2c_ppo_acktr.envs.physics.backend import physics_entry_point

BACKENDS = ["mujoco-batch", "motrix"]
_NO_MOTRIX = pytest.mark.skipif(not find_spec("motrixsim"), reason="needs the motrix extra")
both = pytest.mark.parametrize(
    "backend", [BACKENDS[0], pytest.param(BACKENDS[1], marks=_NO_MOTRIX)]
)
CRANE = f"{__name__}:Crane"
CRATE_SPEED, RAIL_SPEED = 4, 10  # columns of qvel


class Crane(Task):
    xml_file = Path(__file__).with_name("crane.xml")
    plan = Plan(
        fields=("qvel", "ctrl", "qpos"),
        sensors=("gyro", "turn", "touch", "tip"),
        bodies=("crate", "hand"),
        masses=("sled", "crate"),
        frictions=("crate",),
        goal_size=1,
    )
    frame_skip = 4
    max_episode_steps = 7

    def __init__(self, plan=None, **changes):
        self.plan = Plan(**plan) if plan else self.plan
        vars(self).update(changes)

    def start(self, rest, generator):
        spreads = (0.01, 0.5, 0.5, 0.5, 1)
        return rest._make(jitter(*pair, generator) for pair in zip(rest, spreads, strict=True))

    def observe(self, state):
        sensors = map(state.sensor, self.plan.sensors)
        bodies = (view for name in self.plan.bodies for view in state.body(name))
        return torch.cat([state.qpos, state.qvel, state.goal, *sensors, *bodies], 1)

    def outcome(self, before, after, actions):
        return (after.qpos - before.qpos).sum(1), after.qpos[:, 0] > 0.12


def make(backend, name=CRANE, count=4, device="cpu", threads=None, **kwargs):
    config = Config(env_backend=backend, env_name=name, env_kwargs=kwargs, num_workers=threads)
    return physics_entry_point(config)[1](num_envs=count, device=device)


def random_actions(env, steps, seed=0):
    shape = (steps, env.num_envs, *env.single_action_space.shape)
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) * 2 - 1


def play(env, actions):
    """Everything that the steps returned, as ``[steps, rows, ...]``."""
    rows = []
    for each in actions:
        obs, reward, terminated, truncated, info = env.step(each.to(env.bridge.device))
        scalars = torch.stack([reward, terminated, truncated], 1)
        rows.append(torch.cat([obs, info["final_obs"], scalars], 1))
    return torch.stack(rows).cpu()
