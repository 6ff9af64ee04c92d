"""The tasks against Gymnasium's, and whole runs."""

import json

import gymnasium
import motrixsim
import numpy as np
import pytest
import torch

from a2c_ppo_acktr import resume
from a2c_ppo_acktr.envs.physics.tasks import TASKS
from a2c_ppo_acktr.state.rebuild import NotRestored
from tests.envs.physics.support import CRANE, Crane, both, make, play, random_actions
from tests.support.runs import progress, run_python, tiny_flags, tiny_run

RUNNER = {
    "forward_reward_weight": 2,
    "ctrl_cost_weight": 0.5,
    "exclude_current_positions_from_observation": False,
    "frame_skip": 3,
}
VARIANTS = [
    *((name, {}) for name in TASKS),
    ("HalfCheetah-v5", RUNNER | {"reset_noise_scale": 0}),
    ("Hopper-v5", RUNNER | {"healthy_state_range": [-3, 4], "healthy_reward": 3}),
    ("Walker2d-v5", {"terminate_when_unhealthy": False, "healthy_z_range": [1.2, 2]}),
]


@pytest.mark.parametrize(("name", "kwargs"), VARIANTS)
def test_mujoco_batch_matches_gymnasium_from_the_same_state(name, kwargs):
    kwargs = kwargs | {"max_episode_steps": 40}
    env = make("mujoco-batch", name, 3, **kwargs)
    twins = [gymnasium.make(name, **kwargs) for _ in range(3)]
    assert env.single_observation_space == twins[0].observation_space
    assert env.single_action_space == twins[0].action_space

    def follow(row, obs):
        twins[row].reset()
        state, twin = env.bridge.state, twins[row].unwrapped
        twin.set_state(state.qpos[row].numpy(), state.qvel[row].numpy())
        assert np.array_equal(obs[row], twin._get_obs())

    obs, _ = env.reset(seed=1)
    for row in range(3):
        follow(row, obs)
    falls = ends = 0
    for actions in random_actions(env, 100):
        obs, rewards, terminated, truncated, info = env.step(actions)
        for row, twin in enumerate(twins):
            expected, reward, *flags, _ = twin.step(actions[row].numpy())
            assert np.array_equal(info["final_obs"][row], expected)
            assert rewards[row].item() == pytest.approx(reward, abs=1e-6)
            assert [terminated[row], truncated[row]] == flags
            if any(flags):
                follow(row, obs)
                falls, ends = falls + flags[0], ends + 1
            else:
                assert np.array_equal(obs[row], expected)
    assert ends >= 6
    assert bool(falls) == ("Cheetah" not in name and "terminate_when_unhealthy" not in kwargs)


@pytest.mark.parametrize("name", TASKS)
def test_starts_and_time_limits_are_gymnasiums(name):
    env, twin = make("mujoco-batch", name, 1000), gymnasium.make(name)
    ours = env.reset(seed=0)[0].numpy()
    theirs = np.array([twin.reset(seed=seed)[0] for seed in range(1000)])
    assert ours.std(0) == pytest.approx(theirs.std(0), rel=0.15)
    assert (abs(ours.mean(0) - theirs.mean(0)) < 0.2 * theirs.std(0)).all()
    assert env.task.max_episode_steps == twin.spec.max_episode_steps


@pytest.mark.parametrize("name", TASKS)
def test_motrix_runs_the_same_task(name):
    envs = [make(backend, name) for backend in ("mujoco-batch", "motrix")]
    assert envs[0].single_observation_space == envs[1].single_observation_space
    assert envs[0].single_action_space == envs[1].single_action_space
    torch.testing.assert_close(*(env.reset(seed=3)[0] for env in envs), atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", TASKS)
def test_motrix_follows_one_scene_that_is_stepped_directly(name):
    env = make("motrix", name)
    env.reset(seed=0)
    bridge, scene = env.bridge, motrixsim.load_model(env.task.xml_file)
    data = motrixsim.SceneData(scene, batch=[4])
    data.reset(scene, bridge.state.qpos.float().numpy(), bridge.state.qvel.float().numpy())
    for controls in random_actions(env, 10):
        bridge.write_controls(controls)
        data.actuator_ctrls = controls.numpy()
        scene.step_n(data, env.task.frame_skip)
        np.testing.assert_allclose(bridge.step().qpos, data.dof_pos, atol=1e-4)


@both
@pytest.mark.parametrize("name", [CRANE, "HalfCheetah-v5"])
def test_a_saved_state_and_a_seed_each_decide_all_that_follows(backend, name):
    env, other = make(backend, name), make(backend, name)
    actions = random_actions(env, 40)
    env.reset(seed=1)
    opening = play(env, actions[:20])
    torch.save(env.state_dict(), "state.pt")
    rest = play(env, actions[20:])
    other.reset(seed=2)
    assert not play(other, actions[:20]).equal(opening)
    other.load_state_dict(torch.load("state.pt", weights_only=True))
    assert play(other, actions[20:]).equal(rest)
    for counter, total in env.counters().items():
        assert "seconds" in counter or other.counters()[counter] == total
    other.reset(seed=1)
    assert play(other, actions[:20]).equal(opening)


def test_a_state_of_another_model_is_not_claimed(tmp_path):
    state = make("mujoco-batch").state_dict()
    edited = tmp_path / "crane.xml"
    edited.write_text(Crane.xml_file.read_text().replace('mass="2"', 'mass="3"'))
    with pytest.raises(NotRestored, match="another crane.xml"):
        make("mujoco-batch", xml_file=str(edited)).load_state_dict(state)
    with pytest.raises(NotRestored, match="another plan, size or simulator"):
        make("motrix").load_state_dict(state)


@pytest.mark.parametrize("name", [CRANE, "Hopper-v5"])
def test_threads_change_no_bit(name):
    outcomes = []
    for threads, expected in ((0, 1), (3, 3)):
        env = make("mujoco-batch", name, 7, threads=threads)
        assert env.bridge._simulator._batch.nthread == expected
        env.reset(seed=0)
        outcomes.append(play(env, random_actions(env, 40)))
    assert outcomes[0].equal(outcomes[1])


def test_threads_are_used_only_where_the_batch_repays_them(monkeypatch):
    monkeypatch.setattr("a2c_ppo_acktr.envs.physics.mujoco_batch.usable_cores", lambda: 8)
    envs = [make("mujoco-batch", "HalfCheetah-v5", count) for count in (2, 16, 256)]
    assert [env.bridge.threads for env in envs] == [1, 4, 8]


def test_motrix_threads_change_no_bit_and_its_loading_is_one_line():
    env = make("motrix", "Hopper-v5", 7)
    env.reset(seed=0)
    expected = play(env, random_actions(env, 30))
    script = (  # a process has one pool
        "from tests.envs.physics.support import *\n"
        "env = make('motrix', 'Hopper-v5', 7, threads=0)\n"
        "env.reset(seed=0)\n"
        "torch.save(play(env, random_actions(env, 30)), 'one.pt')"
    )
    result = run_python("-c", script)
    ignored = "compiler@inertiafromgeom, option@integrator"
    assert result.stderr == f"MotrixSim ignores these parts of hopper.xml: {ignored}.\n"
    assert result.stdout == ""
    assert torch.load("one.pt").equal(expected)


@both
def test_a_run_logs_its_transfers_and_resumes_exactly(backend, tmp_path):
    settings = {"env_name": "examples.own_robot:Reach", "env_backend": backend}
    settings |= {"engine": "torch", "save_interval": 2, "log_interval": 1}
    expected = tiny_run("run", **settings).weights_sha256
    rows = progress("run")
    assert 16 <= float(rows[1]["uploads"]) - float(rows[0]["uploads"]) <= 32
    (tmp_path / "run/checkpoints/update-000000000004.pt").unlink()
    assert resume("run").weights_sha256 == expected
    for counter in ("uploads", "downloads", "upload_bytes", "download_bytes", "syncs"):
        assert [row[counter] for row in progress("run")] == [row[counter] for row in rows]


def test_a_policy_from_the_batch_plays_in_gymnasium(cli):
    tiny_run("run", env_name="InvertedPendulum-v5", env_backend="mujoco-batch", engine="torch")
    status, out, _ = cli("eval", "run", "--env-backend", "gymnasium", "--episodes", 1, "--json")
    assert status == 0
    result = json.loads(out)  # a point for each step but the one on which the pole falls
    assert result["returns"] == [result["lengths"][0] - 1]


@both
def test_the_pendulum_is_solved(backend, cli):
    task = ["--env-name", "InvertedPendulum-v5", "--env-backend", backend, "--num-workers", 0]
    task += ["--num-processes", 32, "--num-steps", 32, "--num-mini-batch", 4, "--lr", 2e-3]
    assert cli("train", *task, "--num-env-steps", 4e4, "--log-dir", "run")[0] == 0
    status, out, _ = cli("eval", "run", "--env-backend", "gymnasium", "--episodes", 2, "--json")
    assert status == 0 and json.loads(out)["mean_return"] >= 950


class Blind(Crane):
    def observe(self, state):
        return state.qpos[:, 0]


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("Hoper-v5", {}, "Did you mean Hopper-v5"),
        ("Hopper-v5", {"gravity": 1}, "It takes xml_file, "),
        ("Hopper-v5", {"healthy_reward": "1"}, "healthy_reward must be a number"),
        ("Hopper-v5", {"healthy_z_range": [1]}, "must be two numbers"),
        ("Hopper-v5", {"frame_skip": 0}, "frame_skip must be a whole number above 0"),
        ("Hopper-v5", {"xml_file": "./none.xml"}, "no MJCF file none.xml"),
        ("examples.custom_env:ReachTheGoal", {}, "needs a subclass of"),
        ("a2c_ppo_acktr.batched.physics:Task", {}, "must define observe, outcome, start"),
        (f"{__name__}:Blind", {}, "must return a tensor of shape (4, size), not (4,)"),
        (CRANE, {"xml_file": "broken.xml"}, "not a valid MJCF file"),
        (CRANE, {"plan": {"sensors": ["giro"]}}, "no sensor 'giro'. Did you mean gyro?"),
        (CRANE, {"plan": {"sensors": ["wrist"]}}, "supports only a part of MJCF"),
        (CRANE, {"plan": {"sensors": "gyro"}}, "must be a tuple of names"),
        (CRANE, {"plan": {"bodies": ["leg"]}}, "no body 'leg'. It has: arm, hand, crate, sled."),
        (CRANE, {"plan": {"masses": ["arm", "arm"]}}, "has a name twice"),
        (CRANE, {"plan": {"frictions": ["flor"]}}, "no geom 'flor'"),
        (CRANE, {"plan": {"fields": ["qacc"]}}, "no state field 'qacc'"),
        (CRANE, {"plan": {"fields": ["act"]}}, "needs act, and --env-backend motrix supports"),
    ],
)
def test_a_bad_task_is_refused_before_any_work(cli, tmp_path, name, kwargs, message):
    (tmp_path / "broken.xml").write_text("<mujoco><wheel/></mujoco>")
    flags = tiny_flags(env_backend="motrix", env_name=name, env_kwargs=kwargs, log_dir="run")
    status, _, errors = cli("train", *flags)
    assert status == 2
    assert message in errors
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("backend", "extra"), [("mujoco-batch", "mujoco"), ("motrix", "motrix")])
def test_a_missing_simulator_names_its_extra(cli, monkeypatch, backend, extra):
    monkeypatch.setattr("a2c_ppo_acktr.envs.physics.backend.find_spec", lambda _: None)
    status, _, errors = cli("train", *tiny_flags(env_backend=backend, env_name="Hopper-v5"))
    assert status == 2
    assert f'pip install ".[{extra}]"' in errors


@both
def test_a_run_whose_simulation_diverges_fails_and_says_so(cli, tmp_path, backend):
    text = Crane.xml_file.read_text().replace('joint="rail"/>', 'joint="rail" gear="1e16"/>')
    (tmp_path / "wild.xml").write_text(text)
    settings = {"env_name": CRANE, "env_kwargs": {"xml_file": "wild.xml"}, "engine": "torch"}
    threads = 2 if backend == "mujoco-batch" else None  # which then warn through Python
    status, _, errors = cli(
        "train", *tiny_flags(env_backend=backend, num_workers=threads, **settings)
    )
    assert status == 1
    assert "The simulation diverged in environments 0, 1, 2, 3" in errors
    assert not (tmp_path / "MUJOCO_LOG.TXT").exists()


@both
def test_the_benchmark_times_both_sides_in_every_round(cli, backend):
    sizes = ("--num-envs", 2, "--num-steps", 4, "--repeats", 2, "--engine", "torch")
    status, out, _ = cli("bench", "physics", "--env-backend", backend, *sizes, "--json")
    assert status == 0
    (result,) = json.loads(out)
    assert len(result["collection_rates"]) == len(result["bare_rates"]) == 2
    assert result["transfers_per_step"] == 2
