"""Runs every verb that writes, once among the user's own files and once with a secret."""

import io
import json
import shutil
import sys
import zipfile
from pathlib import Path

import gymnasium
import pytest
from stable_baselines3 import PPO

import a2c_ppo_acktr as a2c
from a2c_ppo_acktr.core.secrets import HIDDEN, hide_secrets
from a2c_ppo_acktr.runs.outputs import RECEIPTS
from tests.experiments.conftest import in_process  # noqa: F401
from tests.runs.test_trackers import _offline  # noqa: F401
from tests.support.runs import read_json, tiny_config

SECRET = "sk-planted-4711"
MINE = b"The user's own work.\n"
SMALL = {"num_processes": 2, "num_steps": 16, "num_env_steps": 64, "hidden_sizes": [4]}
SMALL |= {"num_mini_batch": 1, "ppo_epoch": 1, "warmup_steps": 0, "engine": "torch"}
SUITE = """
environments = ["{env}"]
seeds = [1]
final_evaluation_episodes = 1
[settings]
{settings}
"""
VERBS = {
    "train": "train --config ../small.toml --log-dir run --save-dir models --tensorboard",
    "resume": "resume run --num-env-steps 96 --eval-interval 1 --eval-episodes 1",
    "import": "import ../model.zip --env-name {env} --env-kwargs {kwargs} --log-dir imported",
    "reproduce": "reproduce ../run --out again",
    "export": "export ../run --out policy.pt2",
    "record": "record ../run --episodes 1 --out episodes.pt",
    "enjoy": "enjoy ../run --video video.gif --max-steps 2",
    "plot": "plot ../run",
    "bench run": "bench run ../suite.toml --out paper --jobs 1",
    "tune": "tune ../search.toml --out paper --jobs 1 --trials 1 --final-seeds 1 --prune-at",
}


class Service(gymnasium.Wrapper):
    """Needs its key, and keeps it where a checkpoint would find it."""

    def __init__(self, api_key=None, render_mode=None):
        if api_key not in (SECRET, None):
            raise PermissionError(f"the key {api_key} is wrong")
        super().__init__(gymnasium.make("CartPole-v1", render_mode=render_mode))
        self.headers, self.requests = {"Authorization": f"Bearer {api_key}"}, []

    def step(self, action):
        self.requests = [*self.requests[-2:], json.dumps(self.headers)]
        return self.env.step(action)


class Signed(gymnasium.Wrapper):
    def __init__(self, env, password):
        assert password == SECRET
        super().__init__(env)


ENV = f"{__name__}:Service"


def write_inputs(folder, **kwargs):
    """Write the files that the verbs read, and return the verbs' arguments."""
    lines = [f"{name} = {json.dumps(value)}" for name, value in SMALL.items()]
    settings = "\n".join([*lines, f"env_kwargs = '{json.dumps(kwargs)}'"])
    (folder / "small.toml").write_text(f'env_name = "{ENV}"\n{settings}')
    suite = SUITE.format(env=ENV, settings=settings)
    (folder / "suite.toml").write_text(f"{suite}[grid]\nlr = [0.1, 0.2]")
    (folder / "search.toml").write_text(f"{suite}[search]\nlr = [0.1, 0.2]")
    PPO("MlpPolicy", "CartPole-v1", device="cpu").save(folder / "model.zip")
    words = {"env": ENV, "kwargs": json.dumps(kwargs, separators=(",", ":"))}
    return {verb: [w.format(**words) for w in line.split()] for verb, line in VERBS.items()}


def files(folder="."):
    return {path for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verbs")
    commands = write_inputs(folder)
    a2c.train(a2c.load_config(file=folder / "small.toml", log_dir=str(folder / "run"), save_dir=""))
    return folder, commands


@pytest.mark.parametrize("verb", VERBS)
def test_a_foreign_file_at_any_path_that_a_verb_writes_stays(
    verb, inputs, cli, monkeypatch, request
):
    """All paths are planted. Each that a refusal names is then freed, until the verb goes on."""
    folder, commands = inputs
    if verb in ("bench run", "tune"):
        request.getfixturevalue("in_process")

    def enter(name):
        (folder / name).mkdir()
        monkeypatch.chdir(folder / name)
        if verb == "resume":
            shutil.copytree(folder / "run", "run")

    enter(f"{verb} clean")
    before = {path: path.read_bytes() for path in files()}
    assert cli(*commands[verb])[0] == 0
    written = {p for p in files() if RECEIPTS not in p.parts and p.read_bytes() != before.get(p)}
    assert written
    for attempt in range(len(written)):
        enter(f"{verb} {attempt}")
        for path in written:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(MINE)
        status, _, error = cli(*commands[verb])
        for path in written:
            renamed = path.parent.glob(f"{path.stem}.*") if verb == "resume" else ()
            assert MINE in [each.read_bytes() for each in (path, *renamed) if each.exists()], path
        named = {path for path in written if path.name in error} if status else written
        named = named or {path for path in written if len(path.parts) > 3}  # a refused folder
        assert named, error
        if not (written := written - named):
            break


@pytest.mark.parametrize("verb", ["speed", "gpu"])
def test_a_benchmark_is_refused_before_it_would_replace_a_file(verb, cli):
    Path("mine.json").write_bytes(MINE)
    status, _, error = cli("bench", verb, "--out", "mine.json")
    assert status == 2 and "mine.json is in the way" in error


def test_a_verb_replaces_its_own_file_until_somebody_changes_it(inputs, cli):
    record = ("record", inputs[0] / "run", "--episodes", 1, "--out")
    assert cli(*record, "mine.pt")[0] == cli(*record, "mine.pt")[0] == 0
    with Path("mine.pt").open("ab") as file:
        file.write(MINE)
    assert cli(*record, "mine.pt")[0] == 2
    assert cli(*record, inputs[0] / "run/checkpoints/best.pt")[0] == 2


def holds_secret(path):
    data = path.read_bytes()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            data += b"".join(map(archive.read, archive.namelist()))
    return SECRET.encode() in data or SECRET in str(path)


@pytest.mark.usefixtures("in_process")
def test_a_secret_reaches_one_file_of_each_run_and_nothing_else(tmp_path, cli, monkeypatch):
    commands = write_inputs(tmp_path, api_key=SECRET)
    given, said = files(tmp_path), []
    wrapper = f'{__name__}:Signed{{"password": "{SECRET}"}}'
    train = ["train", "--config", "small.toml", "--log-dir", "run", "--wrapper", wrapper]
    train += ["--env-kwargs", json.dumps({"api_key": SECRET})]
    train += ["--tracker", "tensorboard", "wandb", "mlflow"]
    others = ["resume run --num-env-steps 96", "eval run --json", "report run --json"]
    others += ["eval run/checkpoints/best.pt", f"check-env {' '.join(commands['import'][2:6])}"]
    Path("elsewhere").mkdir()
    in_order = [(".", train), *((".", each.split()) for each in others)]
    in_order += [("elsewhere", commands[verb]) for verb in list(VERBS)[2:]]
    commands["tune"][3] = "search"
    for folder, command in in_order:
        monkeypatch.chdir(tmp_path / folder)
        monkeypatch.setattr(sys, "argv", ["a2c-ppo", *command])
        status, *output = cli(*command)
        assert status == 0, output
        said += output
    sys.modules["wandb"].teardown()
    assert SECRET not in "".join(said)
    holders = [path for path in files(tmp_path) - given if holds_secret(path)]
    assert {(path.name, path.stat().st_mode & 0o777) for path in holders} == {
        ("secrets.json", 0o600)
    }
    assert not read_json(tmp_path / "run/run.json")["resumes"][0]["episodes_restarted"]


def test_without_its_file_a_secret_must_be_given_again_and_no_error_shows_it(cli):
    kwargs = {"api_key": SECRET}
    a2c.train(tiny_config(**SMALL, env_name=ENV, env_kwargs=kwargs, save_dir="models"))
    (policy,) = Path("models").rglob("*.pt")
    status, _, error = cli("eval", policy)
    assert status == 2 and "api_key is a secret" in error and "--env-kwargs" in error
    assert a2c.evaluate(policy, 1, env_kwargs=kwargs)["returns"]
    with pytest.raises(a2c.UsageError, match=f"the key {HIDDEN} is wrong") as caught:
        a2c.evaluate(policy, 1, env_kwargs={"api_key": "sk-another"})
    assert "sk-another" not in str(caught.value)


def test_a_traceback_shows_no_secret_and_another_programs_secrets_are_not_read(cli, monkeypatch):
    a2c.train(tiny_config(**SMALL, env_name=ENV, env_kwargs={"api_key": SECRET}, log_dir="run"))
    Path("secrets.json").write_text("[]")
    assert cli("resume", "run", "--num-env-steps", 96)[0] == 0
    monkeypatch.setattr("a2c_ppo_acktr.cli.resume.run", lambda _: {}[SECRET])
    error = cli("resume", "run", "--debug")[2]
    assert "Traceback" in error and HIDDEN in error and SECRET not in error


def test_secrets_are_known_by_their_names():
    names = "key api_key apiKey OPENAI_API_KEY hf_token authToken client-secret db_password"
    secret = dict.fromkeys([*names.split(), "aws_secret_access_key", "api_key_2"], "text")
    secret |= dict.fromkeys(["db_pwd", "password_admin", "auth", "access_keys"], "text")
    assert set(hide_secrets({"nested": [secret]})["nested"][0].values()) == {HIDDEN}
    plain = dict.fromkeys(["obs_key", "monkey", "tokenizer", "password_file", "keys"], "text")
    plain |= {"max_tokens": 5, "has_key": True, "key": 3}
    assert hide_secrets(plain) == plain
