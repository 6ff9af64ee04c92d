import json
import os
import signal
import sys
from pathlib import Path

import av
import numpy as np
import pytest

from a2c_ppo_acktr.deploy import rendering
from a2c_ppo_acktr.runs.checkpoints import read_checkpoint, serialise
from a2c_ppo_acktr.runs.outputs import Output
from tests.deploy.envs import BLUE, RED
from tests.deploy.policies import OURS, save_policy
from tests.support.runs import ROOT, run_python


@pytest.fixture(scope="module")
def painter(tmp_path_factory):
    path = tmp_path_factory.mktemp("painter") / "p.pt"
    save_policy(path, env_name=f"{OURS}:Painter", wrapper=[], actor_gain=0.0)
    return path


def quirk(name):
    return "--env-kwargs", json.dumps({"quirk": name})


def pictures(path):
    with av.open(str(path)) as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]


@pytest.mark.parametrize(
    ("name", "shape", "tolerance"), [("v.mp4", (34, 48, 3), 6), ("new/v.GIF", (33, 47, 3), 0)]
)
@pytest.mark.parametrize("how", [None, "floats", "growing"])
def test_a_video_holds_whole_games(cli, painter, name, shape, tolerance, how):
    status, printed, _ = cli("enjoy", painter, "--video", name, "--episodes", 2, *quirk(how))
    assert status == 0
    assert printed.splitlines() == [
        "Episode 1: return 30.00 in 6 steps",
        "Episode 2: return 30.00 in 6 steps",
        f"Video: {name}",
    ]
    found = pictures(name)
    assert {picture.shape for picture in found} == {shape}
    colours = [picture[16, 20] for picture in found]
    np.testing.assert_allclose(colours, ([RED] * 6 + [BLUE]) * 2, atol=tolerance + bool(how))
    with av.open(name) as file:
        assert file.duration / av.time_base == pytest.approx(1.4)


def test_an_endless_game_is_cut_and_a_fast_one_skips_pictures(cli, painter):
    flags = ("--max-steps", 20, "--fps", 100, *quirk("endless"))
    status, printed, notes = cli("enjoy", painter, "--video", "v.mp4", *flags)
    assert status == 0 and "return 100.00 in 20 steps" in printed and "--max-steps" in notes
    assert len(pictures("v.mp4")) == 11


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with SIGINT ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("name", ["v.mp4", "v.gif"])
@pytest.mark.parametrize(("sent", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_a_signal_leaves_a_valid_video(cli, painter, name, sent, status):
    assert cli("enjoy", painter, "--video", name, *quirk(sent))[0] == status
    assert len(pictures(name)) == 4


@pytest.mark.parametrize(
    ("flags", "expected", "message"),
    [
        (quirk("raise"), 1, "the brush broke"),
        (quirk("blank"), 2, "cannot render: render() returned None"),
        (("--env-name", f"{OURS}:unseen"), 2, "must take render_mode='rgb_array'"),
        (("--env-name", "CartPole-v1"), 2, "does not fit CartPole-v1"),
        (("--video", "v.avi"), 2, "must end in .mp4 or .gif"),
        (("--episodes", 0), 2, "--episodes must be at least 1"),
        (("--max-steps", "many"), 2, "--max-steps must be a number"),
    ],
)
def test_a_failure_is_explained_and_leaves_the_old_video(cli, painter, flags, expected, message):
    Output(Path("v.mp4"), "enjoy").write(b"old")
    status, _, error = cli("enjoy", painter, "--video", "v.mp4", *flags)
    assert status == expected and message in error
    files = [file for file in Path().iterdir() if file.is_file()]
    assert [(file.name, file.read_text()) for file in files] == [("v.mp4", "old")]


def test_a_window_needs_a_display_and_a_video_needs_the_extra(cli, painter, monkeypatch):
    status, _, error = cli("enjoy", painter)
    assert status == 2 and "no display" in error and "--video" in error
    monkeypatch.setitem(sys.modules, "av", None)
    status, _, error = cli("enjoy", painter, "--video", "v.mp4")
    assert status == 2 and 'pip install ".[enjoy]"' in error


def test_the_window_shows_the_picture_until_it_is_closed(cli, painter):
    os.environ["SDL_VIDEODRIVER"] = "dummy"
    assert cli("enjoy", painter, "--fps", 50, *quirk("close"))[:2] == (0, f"On screen: {RED}\n")


def test_sampling_follows_the_seed(cli, painter):
    def scores(*flags):
        paying = ("--env-name", f"{OURS}:Paying", "--episodes", 4, "--video", "v.gif")
        return cli("enjoy", painter, *paying, *flags)[1]

    assert scores().count("return 0.00") == 4
    assert scores("--non-det") == scores("--non-det") != scores("--non-det", "--seed", 2)


def test_masks_are_obeyed(cli):
    save_policy(Path("p.pt"), env_name=f"{OURS}:Picky", wrapper=[])
    assert "return 30.00" in cli("enjoy", "p.pt", "--video", "v.gif")[1]


def test_a_run_of_another_backend_is_shown_through_gymnasium(cli):
    save_policy(Path("p.pt"), wrapper=[])
    state = read_checkpoint(Path("p.pt"))
    state["config"]["env_backend"] = "envpool"
    Path("p.pt").write_bytes(serialise(state))
    assert cli("enjoy", "p.pt", "--video", "v.mp4", "--max-steps", 3)[0] == 0
    assert pictures("v.mp4")[0].shape == (400, 600, 3)
    status, _, error = cli("enjoy", "p.pt", "--video", "v.mp4", "--env-name", "Acrobot-v1")
    assert status == 2 and "--env-backend envpool" in error


@pytest.mark.parametrize(
    ("installed", "chosen"), [(["EGL", "OSMesa"], "egl"), (["OSMesa"], "osmesa"), ([], None)]
)
def test_mujoco_is_given_a_library_that_is_installed(monkeypatch, installed, chosen):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(rendering, "find_library", installed.__contains__)
    rendering.prepare_rendering(offscreen=True)
    assert os.environ.get("MUJOCO_GL") == chosen


def test_upstreams_command_films_mujoco_without_a_display(cli):
    save_policy(Path("trained_models/ppo/Reacher-v4.pt"), env_name="Reacher-v4", wrapper=[])
    flags = "--load-dir trained_models/ppo --env-name Reacher-v2 --non-det --log-interval 1"
    script = ROOT / "scripts/enjoy.py"
    done = run_python(script, *flags.split(), "--video", "v.mp4", "--max-steps", 2)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    found = pictures("v.mp4")
    assert len(found) == 3 and found[0].std() > 10
    status, _, error = cli("enjoy", "trained_models", "--env-name", "Reacher-v2")
    assert status == 2 and "There are: trained_models/ppo/Reacher-v4.pt" in error


@pytest.mark.parametrize(("is_scaled", "action"), [(True, 50), (False, 0.5)])
def test_only_a_scaled_policy_takes_the_bounds_of_a_wider_task(cli, is_scaled, action):
    settings = {"distribution": "tanh", "actor_gain": 0.0, "scale_actions": is_scaled}
    save_policy(Path("p.pt"), env_name=f"{OURS}:Pushing", **settings)
    status, out, _ = cli("enjoy", "p.pt", "--video", "v.gif", "--env-kwargs", '{"high": 100}')
    assert status == 0 and f"return {6 * action:.2f} in 6 steps" in out
