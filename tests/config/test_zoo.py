import inspect
import json
from pathlib import Path

import pytest
import stable_baselines3 as sb3
import torch

from a2c_ppo_acktr import UsageError, load_config
from a2c_ppo_acktr.config.zoo import zoo_settings

FILE = """\
# Réglages
default:
  n_timesteps: !!float 1e4
  policy: 'MlpPolicy'

atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper:
        noop_max: 7
  frame_stack: 4
  policy: 'CnnPolicy'

Pendulum-v1: &swing
  normalize: "{'norm_obs': False}"
  n_envs: 3
  n_steps: 100
  n_timesteps: 1e3
  batch_size: 50
  learning_rate: lin_1e-3
  clip_range: lin_0.3
  vf_coef: 0.4
  target_kl: 0.02
  use_sde: True
  sde_sample_freq: 4
  policy_kwargs: "dict(log_std_init=-2,
                       activation_fn=nn.ELU,
                       net_arch=dict(pi=[8], vf=[16, 4]),
                       )"

MountainCarContinuous-v0:
  <<: *swing
  learning_rate: 5e-5
"""


def settings(text, env_name="Pendulum-v1", name="ppo.yml", algo=None):
    Path(name).write_text(text, "utf-8")
    return zoo_settings(name, env_name, algo)


def entry(name="ppo.yml", **keys):
    return settings(json.dumps({"Pendulum-v1": keys}), name=name)


def has(found, **expected):
    assert {name: found.get(name) for name in expected} == expected


def test_an_entry_becomes_our_settings(caplog):
    found = settings(FILE)
    has(found, algo="ppo", num_processes=3, num_steps=100, minibatch_size=50, num_env_steps=1200)
    has(found, lr=1e-3, lr_schedule="linear", clip_param=0.3, clip_schedule="linear")
    has(found, value_loss_coef=0.8, target_kl=0.03, normalize_obs=False, normalize_reward=True)
    has(found, distribution="gsde", sde_sample_freq=4, log_std_init=-2, activation="elu")
    has(found, hidden_sizes=(8,), critic_hidden_sizes=(16, 4), actor_gain=0.01)
    assert load_config(**found).total_steps == 1200 and not caplog.text
    merged = settings(FILE, "MountainCarContinuous-v0")
    assert merged == found | {"lr": 5e-5, "lr_schedule": "constant"}


@pytest.mark.parametrize("algo", ["ppo", "a2c"])
def test_what_is_left_out_has_the_real_librarys_default(algo):
    parameters = inspect.signature(getattr(sb3, algo.upper())).parameters.values()
    stated = {p.name: p.default for p in parameters if isinstance(p.default, int | float)}
    for name in ("verbose", "stats_window_size", "_init_setup_model"):
        del stated[name]
    assert len(stated) > 10
    assert entry(f"{algo}.yml") == entry(f"{algo}.yml", **stated)
    has(entry(f"{algo}.yml"), normalize_obs=False, normalize_reward=False, num_processes=1)


@pytest.mark.parametrize("algo", ["PPO", "A2C"])
@pytest.mark.parametrize("kind", [None, "Adam", "RMSprop"])
@pytest.mark.parametrize("keywords", [None, {}, {"eps": 0.25}])
def test_the_optimiser_is_the_one_that_the_real_library_builds(algo, kind, keywords):
    options = {} if keywords is None else {"optimizer_kwargs": keywords}
    ours = entry(f"{algo}.yml", policy_kwargs=options | ({"optimizer_class": kind} if kind else {}))
    options |= {"optimizer_class": getattr(torch.optim, kind)} if kind else {}
    real = getattr(sb3, algo)("MlpPolicy", "Pendulum-v1", policy_kwargs=options).policy.optimizer
    has(ours, optimiser=type(real).__name__.lower(), eps=real.defaults["eps"])


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_file_from_windows_reads_like_a_clean_one(encoding, newline):
    Path("ppo-windows.yml").write_text(FILE, encoding, newline=newline)
    assert zoo_settings("ppo-windows.yml", "Pendulum-v1") == settings(FILE)


def test_atari_and_default_entries_stand_in(caplog):
    found = settings(FILE, "ale_py:ALE/Pong-v5")
    has(found, cnn="nature", hidden_sizes=(), frame_stack=4, clip_rewards=True, wrapper=())
    assert found["env_kwargs"] == {"noop_max": 7} and not caplog.text
    has(settings(FILE, "Pendulum-v2"), num_env_steps=10240, num_steps=2048, cnn="none")
    assert "default entry applies. Did you mean Pendulum-v1?" in caplog.text
    with pytest.raises(UsageError, match="no entry Pendulum-v2. Did you mean Pendulum-v1"):
        settings(FILE.replace("default:", "other:"), "Pendulum-v2")


def test_the_config_that_zoo_saves_beside_a_model():
    text = "!!python/object/apply:collections.OrderedDict\n- - [n_epochs, 3]\n  - [n_timesteps, 9]"
    has(settings(text, name="config.yml"), algo="ppo", ppo_epoch=3)


def test_other_forms_of_a_network():
    old = entry(policy_kwargs={"net_arch": [5, {"pi": [6]}], "optimizer_kwargs": {}})
    has(old, hidden_sizes=(5, 6), critic_hidden_sizes=(5,), eps=1e-8)
    has(entry(policy="MultiInputPolicy"), cnn_features=256, hidden_sizes=(64, 64))
    found = entry("ppo_lstm.yml", policy="MlpLstmPolicy")
    has(found, recurrent_cell="lstm", recurrent_size=256, num_steps=128, minibatch_size=128)
    found = entry("a2c.yml", use_rms_prop=False, normalize_advantage=True, vf_coef=0.4)
    has(found, optimiser="adam", advantage_norm="rollout", value_loss_coef=0.4)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"clip_range_vf": 0.1}, "clip_range_vf=0.1"),
        ({"use_rms_prop": True}, "use_rms_prop: there is no such"),
        ({"callback": ["my.Callback"]}, "see --callback"),
        ({"normalize": {"clip_obs": 5}}, "normalize.clip_obs=5"),
        ({"policy_kwargs": "dict(ortho_init=False)"}, "policy_kwargs.ortho_init=False"),
        ({"policy_kwargs": "dict(activation_fn=nn.Mish)"}, "activation_fn=Mish"),
        ({"policy_kwargs": "dict(net_arch=dict(qf=[3]))"}, "policy_kwargs.net_arch.qf"),
        ({"policy_kwargs": "dict(optimizer_class=RMSpropTFLike)"}, "RMSpropTFLike"),
    ],
)
def test_a_key_that_is_not_honoured_is_named(caplog, keys, named):
    entry(**keys)
    assert named in caplog.text


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("policy_kwargs: \"dict(a=__import__('os').mkdir('it-ran'))\"", "parsed and never run"),
        ("gamma: !!python/object/apply:os.mkdir [it-ran]", "line 2 is not plain YAML"),
        ("policy_kwargs: dict(a=", "not a Python expression"),
        ("gamma: [", "not plain YAML"),
        ("n_steps: many", "Pendulum-v1: n_steps must be a number"),
        ("learning_rate: cos_0.1", "learning_rate must be a number"),
        ("use_sde: maybe", "use_sde must be true or false"),
        ("policy: my.Policy", "see --network"),
        ("env_wrapper: [{a.B: null, skip: 2}]", "indented below it"),
        ("gamma: 0.9\n  gamma: 0.5", "line 3 is not plain YAML: gamma is given twice"),
        ("gamma: 0.9\nPendulum-v1: {}", "Pendulum-v1 is given twice"),
        ("policy_kwargs: dict(net_arch=[1], net_arch=[2])", "net_arch twice"),
        ("gamma\xa0: 0.9", "line 2: it has an invisible no-break space"),
        ('env_kwargs: {xml_file: "C:\\temp"}', "Write the path in single quotes"),
        ("7", "must hold keys and values"),
    ],
)
def test_a_bad_entry_is_refused_and_nothing_in_it_runs(text, said):
    with pytest.raises(UsageError, match=said):
        settings(f"Pendulum-v1:\n  {text}\n")
    assert not Path("it-ran").exists()


def test_the_algorithm_comes_from_the_flag_the_name_or_the_keys():
    assert settings(FILE, name="mine.yml")["algo"] == "ppo"
    assert settings(FILE, "CartPole-v1", "mine.yml", "a2c")["num_steps"] == 5
    assert settings(FILE, algo="mine:Decayed")["minibatch_size"] == 50
    for arguments, said in [
        (("CartPole-v1", "mine.yml"), "Add --algo"),
        (("Pendulum-v1", "ppo.yml", "a2c"), "is for PPO, not for --algo a2c"),
        (("Pendulum-v1", "sac.yml"), "is for SAC"),
    ]:
        with pytest.raises(UsageError, match=said):
            settings(FILE, *arguments)
