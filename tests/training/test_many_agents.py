"""Groups of agents from the user's end, on games whose every step is known."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.fx.experimental import _config as shape_config

from a2c_ppo_acktr import RunError, load_policy, resume
from a2c_ppo_acktr.rollout.executor import GroupExecutor
from a2c_ppo_acktr.runs.policies import weights_sha256
from tests.support.games import GAMES, LIVES, ROUND
from tests.support.runs import progress, read_json, tiny_flags, tiny_run, tiny_trainer
from tests.transport.test_device_path import Border

FARM = {
    "env_backend": "pettingzoo",
    "env_name": f"{GAMES}:Farm",
    "num_processes": 2,
    "num_steps": 5,
    "num_env_steps": 120,
    "warmup_steps": 5,
    "log_interval": 1,
}
DUEL = FARM | {"env_name": f"{GAMES}:Duel"}
RECURRENT = {"recurrent_policy": True, "recurrent_size": 8, "frame_stack": 2}
RAW = {"normalize_obs": False, "normalize_reward": False}
COLUMNS = {  # the agent of each column, over two worlds
    "fox": 2 * ["fox_0", "fox_1"],
    "hen": 2 * ["hen_0", "hen_1", "hen_2"],
}
COLUMNS["fox+hen"] = COLUMNS["fox"] + COLUMNS["hen"]


def is_live(agent, clock):
    return any(start <= clock % ROUND < end for start, end, _ in LIVES[agent])


def live_steps(agents, clocks):
    return sum(is_live(agent, clock) for agent in agents for clock in clocks)


def weights_after(updates, prepare=lambda trainer: None, **settings):
    with tiny_trainer(**FARM | settings) as trainer:
        prepare(trainer)
        trainer.start()
        for _ in range(updates):
            trainer.update()
        return weights_sha256(trainer.policies)


def sent_actions(trainer, group, steps):
    """What a group's agents do over some steps, ``[steps, slots]``."""
    trainer.collector.reset()
    sent = []
    for _ in range(steps):
        trainer.collector.collect(1)
        sent.append(trainer.collector.envs.lane_packets[0][group].actions[:, 0].copy())
    return np.stack(sent)


def scripted(agent, storage, column, gae_lambda):
    """Each live row's reward and return, for gamma 1/2 and the value ``2 i + time``."""
    number, found = list(LIVES).index(agent), {}
    for row in reversed(storage.live[:-1, column].nonzero()[:, 0].tolist()):
        seen, time = storage.obs["vector"][row, column, :2].tolist()
        assert seen == number and is_live(agent, time)
        time += 1
        ending = next((how for _, end, how in LIVES[agent] if end == time), None)
        ahead = 2 * number + time
        if ending in ("dies", "both"):
            ahead = 0
        elif ending is None and row + 1 < storage.steps:
            ahead = (1 - gae_lambda) * ahead + gae_lambda * found[row + 1][1]
        reward = number + time / 8 + storage.actions[row, column, 0].item() / 64
        if (agent, time) == ("fox_1", 2):  # it is also paid when it comes back
            reward += number + 4 / 8
        found[row] = reward, reward + ahead / 2
    return found


@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "a2c", "use_gae": False},
        {"gae_lambda": 0.5, "num_lanes": 2, "env_kwargs": {"masks": "info"}},
        {"gae_lambda": 0.5, "num_lanes": 2, "share_policy": ("fox+hen",)},
        {"gae_lambda": 0.5, "num_lanes": 2, "learn_slots": 3},
    ],
    ids=["discounted", "gae", "shared", "subset"],
)
def test_every_stored_reward_and_return_is_exact(settings):
    known = {"gamma": 0.5, "lr": 0, "hidden_sizes": ()}
    with tiny_trainer(**FARM | RAW | known | settings) as trainer:
        for learner in trainer.learners.values():
            weight, bias = (each.detach() for each in learner.policy.critic.parameters())
            weight[:], bias[:] = torch.tensor([2, 1, 0, 0]), 0
        trainer.start()
        learned = Counter()
        for start in range(0, 30, 5):  # so a rollout begins at every step of a round
            stats = trainer.collect()
            for name, learner in trainer.learners.items():
                storage, gae_lambda = learner.player.storage, trainer.config.effective_gae_lambda
                assert storage.slots == settings.get("learn_slots", len(COLUMNS[name]))
                assert not storage.rewards[~storage.live[:-1]].any()
                learner.algorithm.estimate_advantages()
                slots = getattr(learner.player, "chosen", range(storage.slots))
                for column, slot in enumerate(slots):
                    rows = scripted(COLUMNS[name][slot], storage, column, gae_lambda)
                    learned[name, slot] += len(rows)
                    for row, expected in rows.items():
                        assert (
                            storage.rewards[row, column],
                            storage.returns[row, column],
                        ) == expected
            assert trainer.learn(stats).env_steps == live_steps(
                COLUMNS["fox+hen"], range(start + 5)
            )
        for (name, slot), count in learned.items():
            assert count == live_steps([COLUMNS[name][slot]], range(30))


@pytest.mark.parametrize(
    "settings",
    [{}, RECURRENT, {"algo": "a2c"}, {"algo": "acktr"}],
    ids=["ppo", "gru", "a2c", "acktr"],
)
def test_garbage_in_dead_rows_changes_no_weight(settings):
    def spoiling(rows_of):
        def prepare(trainer):
            collect = trainer.collector.collect

            def spoil(steps):
                stats = collect(steps)
                for learner in trainer.learners.values():
                    storage = learner.player.storage
                    rows = rows_of(storage.live)
                    # A slot's first live row may have its earlier frame in the row before.
                    is_frame = (storage.live & ~storage.first).roll(-1, 0) & ~storage.live
                    storage.obs["vector"][rows & ~is_frame] = 1e3
                    storage.values[rows] = -77
                    storage.rewards[rows[:-1]] = 1e4
                    storage.log_probs[rows[:-1]] = -30
                    storage.actions[rows[:-1]] = 2
                return stats

            trainer.collector.collect = spoil

        return prepare

    def one_live_row(live):
        rows = torch.zeros_like(live)
        rows[tuple(live.nonzero()[0])] = True
        return rows

    clean = weights_after(3, **settings)
    assert weights_after(3, spoiling(torch.logical_not), **settings) == clean
    assert weights_after(3, spoiling(one_live_row), **settings) != clean


def test_dead_slots_cost_no_inference():
    with tiny_trainer(**FARM) as trainer:
        trainer.start()
        seen = {name: [] for name in trainer.learners}
        for name, policy in trainer.policies.items():
            policy.actor.register_forward_hook(lambda *call, n=name: seen[n].append(len(call[2])))
        trainer.collector.collect(5)
        for name, learner in trainer.learners.items():
            assert seen[name] == [live_steps(COLUMNS[name], [clock]) for clock in range(5)]
            seen[name].clear()
            live = learner.player.storage.live.clone()
            learner.update(0)
            epochs = trainer.config.ppo_epoch
            minibatches = seen[name][-epochs * trainer.config.minibatches :]
            assert seen[name][0] == live[-1].sum()  # the values to bootstrap from
            assert sum(minibatches) == epochs * live[:-1].sum()
            assert live.sum() == live_steps(COLUMNS[name], range(6))


@pytest.mark.parametrize(
    "settings",
    [
        {"chunk_length": 2, "env_kwargs": {"masks": "observation"}, "critic_state": True},
        {"recurrent_cell": "lstm", "share_policy": ("fox+hen",), "num_lanes": 2},
        {"learn_slots": 3, "num_lanes": 2},
    ],
    ids=["chunks", "shared", "subset"],
)
def test_a_recurrent_policys_first_ratio_is_one(settings):
    # Without learning, since a step that spans an update was chosen by the policy before it.
    with tiny_trainer(
        **FARM | RECURRENT | RAW | {"actor_gain": 3.0, "lr": 0} | settings
    ) as trainer:
        trainer.start()
        for _ in range(3):
            trainer.collector.collect(5)
            for learner in trainer.learners.values():
                storage, rows = learner.player.storage, 0
                for batch in storage.minibatches(2, None, trainer.config.chunk_length):
                    log_probs, _, values, *_ = learner.policy.evaluate(batch.inputs, batch.actions)
                    live = batch.weights.bool()
                    torch.testing.assert_close(log_probs[live], batch.log_probs[live])
                    torch.testing.assert_close(values[live], batch.values[live])
                    rows += int(live.sum())
                assert rows == storage.live[:-1].sum()
                learner.update(0)


def test_learning_from_a_subset_changes_nobodys_action():
    def actions(**settings):
        with tiny_trainer(**FARM | RECURRENT | {"actor_gain": 3.0} | settings) as trainer:
            player = trainer.learners["hen"].player
            for each in (player.own, player.everyone) if settings else (player,):
                each.noise = None  # the two draw it in different orders
            trainer.collector.reset()
            sent, envs = [], trainer.collector.envs
            send = envs.send
            live = envs.lane_packets[0]["hen"].live[:, None]
            envs.send = lambda lane, rows: (sent.append(rows["hen"] * live), send(lane, rows))
            trainer.collector.collect(5)
            return np.stack(sent)

    whole = actions()
    assert whole.any() and (actions(learn_slots=2) == whole).all()


def test_threads_change_no_bit(monkeypatch):
    threaded = weights_after(3, **RECURRENT)

    def backwards(_, task, members):
        return [task(member) for member in reversed(members)][::-1]

    monkeypatch.setattr(GroupExecutor, "map", backwards)
    assert weights_after(3, **RECURRENT) == threaded != weights_after(3, seed=2, **RECURRENT)


def test_a_group_that_has_died_out_skips_its_update():
    lives = {"hen_0": [[0, 2, "dies"]], "fox_0": [[0, 20, "cut"]]}
    settings = FARM | {"env_kwargs": {"lives": lives}, "num_env_steps": 48, "num_mini_batch": 8}
    with tiny_trainer(**settings) as trainer:
        trainer.start()
        moved = []
        for _ in range(4):
            before = torch.nn.utils.parameters_to_vector(trainer.policies["hen"].parameters())
            assert "fox/value_loss" in trainer.update().metrics
            after = torch.nn.utils.parameters_to_vector(trainer.policies["hen"].parameters())
            moved.append(not after.equal(before))
        assert moved == [True, False, False, True]
    assert tiny_run("run", **settings | {"num_env_steps": 40}).status == "finished"
    assert [bool(row["hen/value_loss"]) for row in progress("run")] == [True, False, False, True]


def test_the_log_has_each_groups_figures():
    tiny_run("run", **FARM | {"train_groups": ("hen",), "eval_interval": 2, "eval_episodes": 3})
    row = progress("run")[-1]
    assert (float(row["fox/survivors"]), float(row["hen/survivors"])) == (2, 0)
    assert (float(row["fox/win_rate"]), float(row["hen/win_rate"])) == (0, 1)
    assert "fox/value_loss" not in row and row["hen/value_loss"]
    # Without their actions, the hens earn 39.5, and the foxes 14.875.
    assert 0 < 3 * float(row["hen/mean_return"]) - 39.5 < 20 / 64
    assert 0 < 2 * float(row["fox/mean_return"]) - 14.875 < 20 / 64
    assert row["mean_return"] == row["hen/mean_return"]
    assert int(row["env_steps"]) == live_steps(COLUMNS["hen"], range(5 * int(row["update"])))


@pytest.fixture(scope="module")
def champion(tmp_path_factory):
    """A run in which red alone has learned to play 2."""
    folder = str(tmp_path_factory.mktemp("duel") / "run")
    learning = {"lr": 0.02, "gamma": 0.0, "num_env_steps": 600, "num_processes": 4}
    tiny_run(folder, **DUEL | learning | {"train_groups": ("red",), "entropy_coef": 0.0})
    return folder


@pytest.mark.parametrize(
    ("policy", "epsilon", "shares"),
    [
        (None, None, [1 / 3] * 3),
        ("champion", 0.0, [0, 0, 1]),
        ("champion", 0.6, [0.2, 0.2, 0.6]),
    ],
)
def test_the_others_play_at_random_or_as_they_are_told(champion, policy, epsilon, shares):
    told = {"group_policy": (f"blue={champion}",)} if policy else {"train_groups": ("red",)}
    settings = told | {"group_epsilon": epsilon, "num_processes": 16, "num_steps": 1}
    with tiny_trainer(**DUEL | settings) as trainer:
        assert list(trainer.learners) == ["red"]
        sent = sent_actions(trainer, "blue", 30).astype(int).ravel()
    # Four standard errors of 960 draws are 0.064.
    assert np.bincount(sent, minlength=3) / 960 == pytest.approx(shares, abs=0.064 * (epsilon != 0))


def test_eval_reports_who_wins(cli, champion):
    def evaluate(*flags):
        status, out, errors = cli("eval", champion, "--episodes", 7, "--num-workers", 0, *flags)
        assert status == 0, errors
        return json.loads(out) if "--json" in flags else out

    result = evaluate("--json")
    assert (result["group"], result["win_rate"], result["returns"]) == ("red", 1, [12] * 7)
    assert result["lengths"] == [ROUND] * 7 and result["groups"]["blue"]["mean_return"] < 9
    mirror = evaluate("--json", "--against", champion)["groups"]
    assert [(side["mean_return"], side["win_rate"]) for side in mirror.values()] == [(12, None)] * 2
    flags = ["--group", "blue", "--group-policy", f"blue={champion}", "--against", "random"]
    assert evaluate("--json", *flags)["win_rate"] == 1
    assert "red: return 12.00 an agent, 2.0 survivors, won 100%" in evaluate()
    status, _, errors = cli("eval", champion, "--group", "green")
    assert status == 2 and "no group 'green'" in errors


def test_a_run_changes_sides_and_meets_a_rival_that_is_not_handicapped(cli, champion):
    def returns(run, *flags):
        status, out, errors = cli(
            "eval", run, "--episodes", 3, "--num-workers", 0, "--json", *flags
        )
        assert status == 0, errors
        return [side["mean_return"] for side in json.loads(out)["groups"].values()]

    assert returns(champion, "--group", "blue", "--against", "random")[1] == 12
    sparring = {"group_policy": (f"blue={champion}",), "group_epsilon": 0.9, "num_processes": 4}
    tiny_run("sparred", critic_state=True, **DUEL | sparring)
    assert returns("sparred")[1] < 12
    assert returns("sparred", "--against", champion)[1] == 12  # though it knows no global state
    swapped = returns(champion, "--group", "blue", "--against", "sparred")
    assert swapped == returns("sparred", "--against", champion)


def test_an_opponent_is_found_from_elsewhere_and_a_changed_one_is_noticed(cli, monkeypatch):
    tiny_run("rival", **DUEL)
    tiny_run("here/run", group_policy=("blue=rival",), **DUEL)
    resume("rival", num_env_steps=240)
    monkeypatch.chdir("here")
    status, _, errors = cli("eval", "run", "--episodes", 1)
    assert status == 0 and "blue has changed" in errors


def test_a_game_in_which_no_learner_ever_joins_ends_the_run(monkeypatch):
    monkeypatch.setattr("a2c_ppo_acktr.training.trainer._MOST_IDLE_ROUNDS", 4)
    monkeypatch.setitem(LIVES, "ghost_0", [])
    with pytest.raises(RunError, match="No agent of ghost has played"):
        tiny_run("run", train_groups=("ghost",), **FARM)


def test_enjoy_records_a_round(cli, champion):
    status, out, errors = cli("enjoy", champion, "--video", "round.gif")
    assert status == 0 and "return 12.00 in 6 steps" in out, errors
    with Image.open("round.gif") as gif:
        reds = []
        for frame in range(gif.n_frames):
            gif.seek(frame)
            reds.append(gif.convert("RGB").getpixel((0, 0))[0])
    assert reds == pytest.approx([40 * time for time in range(ROUND)], abs=8)


def test_groups_that_share_a_policy_are_saved_alike_and_others_apart():
    def saved(folder, **settings):
        tiny_run(folder, **FARM | settings | {"critic_state": True, "actor_gain": 3.0})
        views = np.random.default_rng(0).normal(size=(32, 4))
        policies = [load_policy(folder, group=group) for group in ("fox", "hen")]
        return [[int(policy({"observation": view})) for view in views] for policy in policies]

    fox, hen = saved("shared", share_policy=("fox+hen",))
    assert fox == hen and len(set(fox)) > 1
    fox, hen = saved("apart")
    assert fox != hen


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--train-groups", "hens"], "no group 'hens'. Did you mean hen?"),
        (["--share-policy", "fox+wolf"], "no group 'wolf'"),
        (["--group-policy", "wolf=random"], "no group 'wolf'"),
        (["--group-policy", "fox=still"], "No action is known to keep fox still"),
        (["--group-policy", "fox=nowhere"], "nowhere"),
        (["--env-name", f"{GAMES}:Motley", "--share-policy", "fox_0+fox_1"], "the same spaces"),
    ],
)
def test_a_bad_lineup_is_refused_before_any_work(cli, flags, message):
    status, _, errors = cli("train", *tiny_flags(log_dir="run", **FARM), *flags)
    assert status == 2 and message in errors and not Path("run/run.json").exists()


def test_a_fault_in_a_world_ends_the_run(cli):
    settings = FARM | {"env_kwargs": {"fault": "nan-reward"}}
    status, _, errors = cli("train", *tiny_flags(log_dir="run", **settings))
    assert status == 1 and "World 0" in errors and "'hen_2'" in errors


@pytest.mark.parametrize("case", ["learners", "opponent"])
def test_workers_and_a_resume_change_no_bit(case):
    def outcome(folder):
        rows = [{k: v for k, v in row.items() if "second" not in k} for row in progress(folder)]
        return read_json(f"{folder}/summary.json")["weights_sha256"], rows

    settings = FARM | RECURRENT | {"save_interval": 2, "keep_checkpoints": 9, "num_lanes": 2}
    settings |= {"env_kwargs": {"masks": "info"}, "critic_state": True, "num_env_steps": 160}
    if case == "opponent":
        tiny_run("rival", **settings | {"actor_gain": 3.0})
        settings |= {"group_policy": ("fox=rival",), "group_epsilon": 0.3, "learn_slots": 4}
    tiny_run("run", **settings)
    expected = outcome("run")
    for path in [*sorted(Path("run/checkpoints").glob("update-*"))[1:], Path("run/summary.json")]:
        path.unlink()
    resume("run", num_workers=2 if case == "learners" else 0)
    assert outcome("run") == expected
    (record,) = read_json("run/run.json")["resumes"]
    assert record["exact"] and 0 < record["env_steps"] < 80


@pytest.mark.parametrize("settings", [{"share_policy": ("fox+hen",)}, {"learn_slots": 3}])
def test_no_stray_tensor_is_on_the_way_to_a_device(monkeypatch, settings):
    """The meta device holds no values, so it takes every slot to be live."""
    monkeypatch.setattr(GroupExecutor, "map", lambda _, task, members: list(map(task, members)))
    with (
        shape_config.patch(meta_nonzero_assume_all_nonzero=True),
        tiny_trainer("meta", **FARM | RECURRENT | settings) as trainer,
    ):
        with Border():
            trainer.collector.reset()
        with Border() as collecting:
            trainer.collector.collect(5)
        assert collecting.downloads == 2 * 5 * (1 + ("learn_slots" in settings))
        for learner in trainer.learners.values():
            with Border() as learning:
                for transform in learner.rewards:
                    transform.apply()
                assert learner.algorithm.update(0.5)["value_loss"].is_meta
                learner.player.actor.refresh_statistics()
            assert learning.downloads == 0


@pytest.mark.cuda
def test_cuda_repeats_itself_with_a_stream_for_each_group():
    settings = FARM | RECURRENT | {"device": "cuda", "cuda_deterministic": True, "learn_slots": 5}
    runs = [tiny_run(f"run-{n}", **settings | {"num_workers": n}) for n in (0, 2)]
    assert runs[0].weights_sha256 == runs[1].weights_sha256
