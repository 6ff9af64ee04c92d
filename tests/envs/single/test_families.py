import random
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from a2c_ppo_acktr import Config, UsageError
from a2c_ppo_acktr.envs.single.factory import make_factory
from a2c_ppo_acktr.envs.single.families import FAMILIES
from tests.support.continuations import play, resume_outcome, source_of
from tests.support.envs import Counting
from tests.support.runs import ROOT, run_python, tiny_run

ONE_OF_EACH = [
    "PongNoFrameskip-v4",
    "HalfCheetah-v4",
    "LunarLander-v3",
    "popgym-RepeatPreviousEasy-v0",
    "HopperBulletEnv-v0",
    "BabyAI-GoToLocal-v0",
    "dm_control/cheetah-run-v0",
    "MinAtar/Breakout-v1",
]


@pytest.mark.parametrize("name", ONE_OF_EACH[1:])  # test_atari.py has Pong
def test_workers_do_not_change_the_weights(name):
    settings = {"env_name": name, "num_processes": 2, "num_env_steps": 64, "engine": "torch"}
    alone, shared = (tiny_run(f"run{n}", num_workers=n, **settings) for n in (0, 1))
    assert alone.weights_sha256 == shared.weights_sha256


def test_every_family_runs_with_no_torch_noise_or_litter(monkeypatch):
    for variable in ("DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(variable, raising=False)
    result = run_python(
        "-c",
        "import sys\n"
        "from tests.support.continuations import play, source_of\n"
        "source_of('CartPole-v1')\n"
        "print({'ale_py', 'mujoco', 'Box2D', 'gym', 'minigrid', 'shimmy'} & set(sys.modules))\n"
        f"for name in {ONE_OF_EACH}:\n"
        "    envs = source_of(name).open(0, 1)\n"
        "    envs.reset(); play(envs, 130); envs.close()\n"
        "print('torch' in sys.modules)",
    )
    assert result.stdout == "set()\nFalse\n"
    assert result.stderr == "observation['mission'] is text, so the policy does not see it.\n"
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("dm.cartpole.swingup", 30),
        ("dm.reacher.easy", 30),
        ("dm.lqr.lqr_2_1", 30),
        ("HopperBulletEnv-v0", 30),
        ("AntBulletEnv-v0", 30),
        ("MiniGrid-Dynamic-Obstacles-6x6-v0", 30),
        ("BabyAI-PickupLoc-v0", 30),
        ("MinAtar/Breakout-v1", -1),
        ("MinAtar/Seaquest-v1", 30),
        ("popgym-ConcentrationEasy-v0", 30),
        ("LunarLander-v3", 70),
        ("BipedalWalker-v3", 70),
    ],
)
def test_a_restored_later_episode_goes_on_exactly(name, limit):
    source = source_of(name, env_kwargs={"max_episode_steps": limit})
    assert resume_outcome(source, 100, 80) == "exact"


def test_minatar_keeps_the_action_that_sticks_across_a_restore_but_not_a_seed():
    kwargs = {"sticky_action_prob": 0.9, "max_episode_steps": 4}
    source = source_of("MinAtar/Seaquest-v1", env_kwargs=kwargs)
    assert {resume_outcome(source, before, 20) for before in range(9, 40, 4)} == {"exact"}
    with closing(source.open(1, 1)) as envs:
        envs.reset()
        first = play(envs, 30)
        envs.reset()
        assert play(envs, 30) == first


def test_flagrun_says_that_it_cannot_be_restored():
    assert "keeps bodies from earlier" in resume_outcome(
        source_of("HumanoidFlagrunBulletEnv-v0"), 2, 2
    )


def test_minatar_renders_bytes():
    env = make_factory(Config(env_name="MinAtar/Breakout-v1")).make(render_mode="rgb_array")
    env.reset(seed=0)
    frame = env.render()
    assert (frame.shape, frame.dtype, frame.max() > 100) == ((320, 320, 3), np.uint8, True)


def test_dm_control_plays_back_in_real_time():
    env = make_factory(Config(env_name="dm.cartpole.swingup")).make()
    assert env.metadata["render_fps"] == pytest.approx(100)


def test_real_mujoco_warnings_reach_stderr_and_no_file():
    result = run_python(
        "-c",
        "from a2c_ppo_acktr import Config\n"
        "from a2c_ppo_acktr.envs.single.factory import make_factory\n"
        "env = make_factory(Config(env_name='HalfCheetah-v2')).make()\n"
        "env.reset(seed=0); env.unwrapped.data.qvel[0] = float('nan')\n"
        "env.step(env.action_space.low)",
    )
    mapped, warning = result.stderr.splitlines()
    assert mapped.endswith("Running HalfCheetah-v4.")
    assert warning.startswith("MuJoCo: Nan, Inf or huge value in QVEL")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("PongNoFrameskip-v4", "ale_py", "atari"),
        ("ALE/Pong-v5", "cv2", "atari"),
        ("Hopper-v5", "gymnasium.envs.mujoco", "mujoco"),
        ("LunarLander-v3", "gymnasium.envs.box2d", "box2d"),
        ("popgym-RepeatFirstEasy-v0", "popgym", "popgym"),
        ("AntBulletEnv-v0", "pybullet", "pybullet"),
        ("BabyAI-GoToLocal-v0", "minigrid", "minigrid"),
        ("dm.cheetah.run", "shimmy", "dm-control"),
        ("MinAtar/Breakout-v1", "minatar.gym", "minatar"),
    ],
)
def test_a_missing_package_names_its_extra(name, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UsageError, match=rf'pip install "\.\[{extra}\]"'):
        make_factory(Config(env_name=name))


def test_missing_packages_in_a_process_that_never_had_them():
    result = run_python(
        "-c",
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['mujoco', 'Box2D', 'ale_py', 'minatar']))\n"
        "from tests.support.continuations import source_of\n"
        "for name in 'Hopper-v5', 'LunarLander-v3', 'Pong-v4':\n"
        "    try: source_of(name)\n"
        "    except ValueError as error: print(error)",
    )
    hopper, lander, pong = result.stdout.splitlines()
    assert "the 'mujoco' extra" in hopper
    assert "the 'box2d' extra" in lander
    assert "are not installed: atari, dm-control, minatar." in pong


def test_every_extra_exists():
    text = (ROOT / "pyproject.toml").read_text()
    assert all(f"\n{family.extra} = [" in text for family in FAMILIES)


class Unpredictable(Counting):
    def __init__(self):
        self.entropy = random.SystemRandom()


def test_a_generator_that_has_no_state_is_not_asked_for_one():
    source = source_of("tests.envs.single.test_families:Unpredictable")
    assert resume_outcome(source, 12, 12) != "wrong"
