import codecs
import dataclasses
import runpy
from pathlib import Path

import pytest

from a2c_ppo_acktr import Config, UsageError, load_config
from a2c_ppo_acktr.config.files import override_for_play, preset_names, to_toml
from arguments import get_args
from tests.support.runs import ROOT, run_python, tiny_flags

UPSTREAM_DEFAULTS = {
    "algo": "a2c", "env_name": "PongNoFrameskip-v4", "seed": 1, "num_env_steps": 10e6,
    "num_processes": 16, "num_steps": 5, "lr": 7e-4, "eps": 1e-5, "alpha": 0.99, "gamma": 0.99,
    "use_gae": False, "gae_lambda": 0.95, "entropy_coef": 0.01, "value_loss_coef": 0.5,
    "max_grad_norm": 0.5, "ppo_epoch": 4, "num_mini_batch": 32, "clip_param": 0.2,
    "use_linear_lr_decay": False, "recurrent_policy": False, "no_cuda": False,
    "cuda_deterministic": False, "log_interval": 10, "save_interval": 100, "eval_interval": None,
    "save_dir": "./trained_models/", "gail": False, "gail_experts_dir": "./gail_experts",
    "gail_batch_size": 128, "gail_epoch": 5,
}  # fmt: skip


def test_the_defaults_are_upstreams():
    arguments = vars(get_args([]))
    assert {name: arguments[name] for name in UPSTREAM_DEFAULTS} == UPSTREAM_DEFAULTS


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--num-env-steps 1e6", "num_env_steps", 1_000_000),
        ("--num-env-steps=2.5e5", "num_env_steps", 250_000),
        ("--num_env_steps 1_000_000", "num_env_steps", 1_000_000),
        ("--num-envs 3", "num_processes", 3),
        ("--seed 9007199254740993", "seed", 2**53 + 1),
        ("--log-std-init -5e-1", "log_std_init", -0.5),
        ("--log_dir=my_runs/a_b", "log_dir", "my_runs/a_b"),
        ("--hidden-sizes 32 16", "hidden_sizes", (32, 16)),
        ("--hidden-sizes 32,16", "hidden_sizes", (32, 16)),
        ("--hidden-sizes", "hidden_sizes", ()),
        ("--wrapper a:B --wrapper c:D", "wrapper", ("a:B", "c:D")),
        ("--num-workers auto", "num_workers", None),
        ("--algo acktr --lr auto", "lr", 0.25),
        ("--no-cuda", "no_cuda", True),
        ('--env-kwargs {"a_b":[1]}', "env_kwargs", {"a_b": [1]}),
    ],
)
def test_spellings(flags, name, value):
    found = getattr(get_args(flags.split()), name)
    assert found == value and type(found) is type(value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lr -1e-3", "--lr must be at least 0"),
        ("--lr nan", "--lr must be a finite number"),
        ("--lr 1e999", "--lr must be a finite number"),
        ("--lr fast", "--lr must be a number"),
        ("--gamma 1.5", "--gamma must be at least 0 and at most 1"),
        ("--num-steps 2.5", "--num-steps must be a whole number"),
        ("--num-processes 0", "--num-processes must be at least 1"),
        ("--hidden-sizes 64 0", "--hidden-sizes must be at least 1"),
        ("--algo dqn", "--algo must be one of"),
        ("--num-env-steps 63", "--num-env-steps 63 is less than one rollout of 64"),
        ("--num-mini-batch 65", "--num-mini-batch 65 is more than one rollout"),
        ("--num-workers 5", "--num-workers 5 is more than --num-processes 4"),
        ("--use-linear-lr-decay --lr-schedule cosine", "contradicts --lr-schedule"),
        ("--no-cuda --device cuda", "--no-cuda contradicts --device"),
        ("--device cuda:99", "--device cuda:99"),
        ("--device gpu", "--device must be"),
        ("--algo a2c --target-kl 0.1", "--target-kl applies only to PPO"),
        ("--recurrent-cell lstm", "need --recurrent-policy"),
        ("--recurrent-policy --chunk-length 17", "--chunk-length 17 is more"),
        ("--env-kwargs [1]", "--env-kwargs must be a JSON object"),
        ('--env-kwargs {"colour":1}', "unexpected keyword argument 'colour'"),
        ("--num-step 5", "Did you mean --num-steps"),
        ("--use-gae False", "a switch takes no value"),
        ("--env-name CartPol-v1", "Did you mean CartPole-v1"),
        ("--env-name no_such_module:Env", "no module 'no_such_module'"),
        ("--preset fastest", "--preset must be one of"),
        ("--config missing.toml", "Cannot read missing.toml"),
        ("--num-steps 1e12 --num-env-steps 1e13", "a minibatch: --num-steps x"),
        ("--save-dir /dev/null/models", "--save-dir"),
        ("--log-dir /dev/null/run", "--log-dir"),
    ],
)
def test_bad_settings_are_refused_by_name_before_any_work(cli, flags, message):
    status, out, error = cli("train", *tiny_flags(), *flags.split())
    assert (status, out) == (2, "") and message in error
    assert not list(Path().iterdir())


@pytest.mark.parametrize("field", [f.name for f in dataclasses.fields(Config)])
def test_no_setting_takes_nan(field):
    with pytest.raises(UsageError, match=field.replace("_", "-")):
        Config(**{field: float("nan")})


def test_flags_beat_the_file_which_beats_the_preset():
    Path("a.toml").write_text('preset = "atari"\nlr = 0.5\nseed = 3\nno-cuda = true')
    arguments = get_args(["--config", "a.toml", "--seed", "1", "--no-use-linear-lr-decay"])
    assert (arguments.num_steps, arguments.lr, arguments.seed) == (128, 0.5, 1)
    assert arguments.no_cuda and arguments.lr_schedule is None


def test_none_puts_back_the_automatic_learning_rate():
    assert load_config(preset="mujoco").lr != load_config(preset="mujoco", lr=None).lr == 7e-4


def test_a_preset_follows_the_algorithm():
    assert load_config(preset="atari").clip_param == 0.1
    assert load_config(preset="atari", algo="a2c").num_steps == 5
    inherited = load_config(preset="gail", algo="acktr")
    assert (inherited.gail, inherited.kfac_damping, inherited.lr) == (True, 0.1, 0.25)


@pytest.mark.parametrize("preset", preset_names())
def test_what_is_printed_reads_back(preset):
    config = load_config(preset=preset, env_kwargs={"a": None}, log_dir='C:\\é "x"\n')
    Path("a.toml").write_text(to_toml(config))
    assert load_config(file="a.toml") == config


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(save):
    Path("a.toml").write_bytes(save("# café\nnum-env-steps = 1e6\n[env_kwargs]\ng = 9.8\n"))
    assert load_config(file="a.toml") == Config(num_env_steps=10**6, env_kwargs={"g": 9.8})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gama = 0.9", "a.toml: unknown setting 'gama'. Did you mean gamma"),
        ("[ppo]\nlr = 1", "not in a table"),
        ("lr = 0,5", "a.toml is not valid TOML.*line 1"),
        ("lr = nan", "a.toml: --lr must be a finite"),
        ('use_gae = "false"', "--use-gae must be true or false"),
        ("num_steps = true", "--num-steps must be a number"),
        ("num_envs = 1\nnum_processes = 2", "a second time"),
    ],
)
def test_a_bad_file_is_refused(text, message):
    Path("a.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        load_config(file="a.toml")


def test_arguments_py_prints_the_configuration():
    Path("a.toml").write_text(
        run_python(ROOT / "arguments.py", "--preset", "mujoco", "--lr", "1").stdout
    )
    assert load_config(file="a.toml") == load_config(preset="mujoco", lr=1)


def test_help_loads_nothing_heavy():
    result = run_python("-X", "importtime", "-m", "a2c_ppo_acktr", "train", "--help")
    assert result.returncode == 0 and "--num-mini-batch" in result.stdout
    assert "numpy" not in result.stderr and "torch" not in result.stderr


def test_a_mistyped_verb_gets_a_suggestion(cli):
    assert cli("trian") == (2, "", "error: There is no verb 'trian'. Did you mean train?\n")


def test_the_flags_page_is_up_to_date():
    flags_page = runpy.run_path(str(ROOT / "scripts/write_flags_page.py"))["flags_page"]
    assert (ROOT / "docs" / "flags.md").read_text() == flags_page(), "run `make docs`"


def test_playing_keeps_the_arguments_of_the_same_environment():
    trained = load_config(env_name="A-v0", env_kwargs={"size": 1, "steps": 2})
    changes = {"env_kwargs": '{"size": 3}'}
    assert override_for_play(trained, changes).env_kwargs == {"size": 3, "steps": 2}
    assert override_for_play(trained, changes | {"env_name": "B-v0"}).env_kwargs == {"size": 3}
