"""A run that somebody else trained is data, until the user says that they trust its code."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import a2c_ppo_acktr as a2c
from a2c_ppo_acktr.runs.trust import mark_untrusted
from tests.support.methods import Heavier
from tests.support.runs import ROOT, read_json, tiny_config

THEIRS = """
import gymnasium, torch
import a2c_ppo_acktr as a2c

def make():
    return gymnasium.make("CartPole-v1")

class Wrapper(gymnasium.Wrapper): ...
class Algo(a2c.PPO): ...
class Network(a2c.ActorCritic): ...

class Transform(a2c.RewardTransform):
    def apply(self):
        return {}

class Callback:
    def on_update(self, run, update): ...

class Keeper:
    def on_update(self, run, update):
        self.kept = (update, Callback().on_update)

class Noting(gymnasium.Wrapper):
    def step(self, action):
        if not __import__("os").path.exists("later"):  # so that no replay brings it back
            self.note = __import__("string").Template("$x").substitute
        return super().step(action)
"""
KEPT = ROOT / "tests/data/runs"
SMALL = {"engine": "torch", "warmup_steps": 0, "num_env_steps": 128}
PLAYING = ["eval run --episodes 1", "record run --out r.pt --episodes 1", "enjoy run --video v.gif"]
TRAINING = ["resume run", "reproduce run"]
LOADING = ["export run --out p.pt2", "train --init-from run --env-name CartPole-v1"]


@pytest.fixture(autouse=True)
def _their_module(monkeypatch):
    Path("theirs.py").write_text(THEIRS)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("a2c_ppo_acktr.training.summary.draw_learning_curve", lambda *_: None)
    yield
    sys.modules.pop("theirs", None)


def train(folder="run", callbacks=(), **settings):
    with a2c.Run(tiny_config(log_dir=folder, **SMALL | settings), callbacks=callbacks) as run:
        next(run)
    sys.modules.pop("theirs", None)


@pytest.fixture
def stranger(monkeypatch, tmp_path):
    """Train as another user, who has another key."""

    def train_as_stranger(**settings):
        with monkeypatch.context() as patch:
            patch.setenv("XDG_CONFIG_HOME", str(tmp_path / "stranger"))
            train(**settings)

    return train_as_stranger


def edit(folder, **settings):
    manifest = read_json(f"{folder}/run.json")
    manifest["config"] |= settings
    Path(folder, "run.json").write_text(json.dumps(manifest))
    for path in Path(folder).rglob("*.pt"):
        state = torch.load(path)
        state["config"] |= settings
        torch.save(state, path)


@pytest.mark.parametrize(
    ("setting", "name", "commands"),
    [
        ("env_name", "theirs:make", PLAYING + TRAINING),
        ("wrapper", "theirs:Wrapper", PLAYING + TRAINING),
        ("network", "theirs:Network", PLAYING + TRAINING + LOADING),
        ("algo", "theirs:Algo", TRAINING),
        ("reward_transform", "theirs:Transform", TRAINING),
        ("callback", "theirs:Callback", TRAINING),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_nothing_that_a_strangers_run_names_is_imported(cli, stranger, setting, name, commands):
    stranger(**{setting: name})
    for command in commands:
        status, _, error = cli(*command.split())
        assert (status, name in error, "--trust" in error) == (2, True, True), command
        assert "theirs" not in sys.modules, command
    assert cli(*PLAYING[0].split(), "--trust")[0] == 0
    assert cli("resume", "run", "--trust")[0] == 0
    assert cli(*PLAYING[0].split())[0] == 0  # this user has now trained it


def test_python_asks_too_and_only_for_what_it_needs(stranger):
    stranger(env_name="theirs:make")
    policy = a2c.load_policy("run")
    with pytest.raises(a2c.UsageError, match="trust=True"):
        a2c.evaluate(policy, 1)
    edit("run", encoder="theirs:Encoder")
    with pytest.raises(a2c.UsageError, match=r"(?s)theirs:make.*theirs:Encoder"):
        a2c.load_policy("run")
    assert "theirs" not in sys.modules
    assert a2c.evaluate(policy, 1, trust=True)["returns"]


def test_own_runs_given_names_and_stock_environments_never_ask(cli, stranger):
    train("mine", env_name="theirs:make", network="theirs:Network")
    shutil.move("mine", "moved")
    assert a2c.evaluate("moved/checkpoints/best.pt", 1)["returns"]
    assert a2c.resume("moved").status == "finished"
    stranger(env_name="theirs:make")
    assert cli(*PLAYING[0].split(), "--env-name", "theirs:make")[0] == 0
    stranger(folder="stock")
    assert a2c.resume("stock").status == "finished"
    game = {"env_name": "mpe2.simple_spread_v4:parallel_env"}
    assert type(mark_untrusted(game, [], "run")["env_name"]) is str


@pytest.mark.parametrize("command", [PLAYING[0], *TRAINING])
@pytest.mark.parametrize(
    "forged",
    [
        {"env_name": "os:mkdir", "env_kwargs": {"path": "ran"}, "trust": True},
        {"env_kwargs": {"path": "ran"}},
        {"env_name": "GymV26Environment-v0", "env_kwargs": {"env_id": "theirs:ran"}},
    ],
    ids=["a name", "an argument", "an id that imports"],
)
def test_a_file_cannot_borrow_a_signature_or_trust_itself(cli, forged, command):
    train(env_name="theirs:make")
    edit("run", **forged)
    status, _, error = cli(*command.split())
    assert status == 2 and "--trust" in error and 'ran"' in error and not Path("ran").exists()


def test_a_runs_history_cannot_name_code_either(cli):
    train()
    a2c.resume("run", num_env_steps=192)
    manifest = read_json("run/run.json")
    manifest["resumes"][0]["changes"]["env_name"] = ["theirs:make", "CartPole-v1"]
    Path("run/run.json").write_text(json.dumps(manifest))
    status, _, error = cli("reproduce", "run")
    assert status == 2 and "--trust" in error and "theirs" not in sys.modules


def test_a_stored_search_runs_only_what_the_users_file_offers(cli):
    shutil.copytree(KEPT / "v1-search", "out")
    Path("s.toml").write_text((KEPT / "v1-search.toml").read_text().replace("fused", "compiled"))
    search = read_json("out/search.json")
    search["trials"][0]["settings"]["wrapper"] = "theirs:Wrapper"
    Path("out/search.json").write_text(json.dumps(search))
    status, _, error = cli("tune", "s.toml", "--out", "out", "--prune-at")
    assert status == 2 and "trial-1 has settings that [search] does not offer" in error


def test_calls_that_a_strangers_checkpoint_would_repeat_need_trust(stranger):
    stranger(callbacks=[Heavier()])
    with pytest.raises(a2c.UsageError, match=r"(?s)gravity.*--trust"):
        a2c.resume("run", callbacks=[Heavier()])
    assert a2c.resume("run", callbacks=[Heavier()], trust=True).status == "finished"


def test_an_opponents_network_needs_trust(stranger):
    game = {"env_name": "tests.support.games:Farm", "env_backend": "pettingzoo"}
    stranger(network="theirs:Network", **game)
    with pytest.raises(a2c.UsageError, match="theirs:Network"):
        train("mine", group_policy=["hen=run"], **game)
    assert "theirs" not in sys.modules
    train("mine", group_policy=["hen=run"], trust=True, **game)


def test_only_its_owner_can_read_the_key(stranger, tmp_path):
    stranger(env_name="theirs:make")
    (key,) = (tmp_path / "stranger/a2c-ppo-acktr").iterdir()
    assert key.stat().st_mode & 0o777 == 0o600


def test_a_stock_runs_state_cannot_name_a_class_or_a_method_to_call(stranger):
    stranger()
    (path,) = Path("run/checkpoints").glob("update-*")
    state = torch.load(path)
    table = state["trainer"]["learners"]["agent"]["table"]
    link = ["object", "pathlib:PosixPath", {"_str": "ran"}]
    call = ["partial", ["method", "symlink_to", link], ["tuple", ["run"]], ["dict", []]]
    rows = {"PPO": json.dumps(["object", "", {"update": call}])}
    table |= {"changed": json.dumps(rows), "start": "{}", "gone": None}
    torch.save(state, path)
    a2c.resume("run")
    assert not Path("ran").exists()
    assert "PPO.update could not be restored" in str(read_json("run/run.json")["resumes"])


def test_state_that_names_a_library_must_be_the_users_own_or_trusted(cli, stranger):
    stranger(wrapper=["theirs:Noting"])
    train("mine", wrapper=["theirs:Noting"], seed=7)
    (theirs,), (mine,) = (list(Path(x, "checkpoints").glob("update-*")) for x in ("run", "mine"))
    state = torch.load(theirs)
    state["signatures"] = torch.load(mine)["signatures"]  # which fit no other state
    torch.save(state, theirs)
    Path("later").touch()
    status, _, error = cli("resume", "run", "--wrapper", "theirs:Noting")
    assert status and "string:Template" in error and "--trust" in error
    assert cli("resume", "run", "--trust")[0] == 0 and cli("resume", "mine")[0] == 0


def test_a_strangers_state_may_name_the_users_code_but_no_method_of_a_library(cli, stranger):
    stranger(callback=["theirs:Keeper"])
    shutil.copytree("run", "plain")
    assert cli("resume", "plain", "--callback", "theirs:Keeper")[0] == 0
    (path,) = Path("run/checkpoints").glob("update-*")
    state = torch.load(path)
    rows = {"Keeper": json.dumps(["object", "", {"kept": ["method", "touch", ["path", "ran"]]}])}
    state["callbacks"][0]["table"]["changed"] = json.dumps(rows)
    torch.save(state, path)
    with pytest.raises(a2c.UsageError, match=r"Keeper .*Path\.touch.*--trust"):
        a2c.resume("run", callback=["theirs:Keeper"])
