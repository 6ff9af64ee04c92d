import shutil
import socket
from pathlib import Path

import pytest

from a2c_ppo_acktr.config.files import load_config
from a2c_ppo_acktr.experiments import grid
from a2c_ppo_acktr.experiments.grid import read_suite
from tests.support.runs import ROOT

TOP = 'environments = ["CartPole-v1", "Acrobot-v1"]\nseeds = [1, 2]\n'


def test_a_variant_beats_an_override_which_beats_the_settings():
    text = f"""\ufeff{TOP}
        [settings]
        preset = "cartpole"
        gamma = 0.1
        [overrides."Acrobot-v1"]
        gamma = 0.2
        [variants.plain]
        [variants."../far"]
        gamma = 0.3
        [grid]
        num-steps = [8, 16]
    """
    Path("s.toml").write_text(text, newline="\r\n")
    cells = read_suite(Path("s.toml"), Path("out")).cells
    assert len({cell.folder for cell in cells}) == 16
    assert all(cell.folder.resolve().parents[2] == Path("out").resolve() for cell in cells)
    assert [(cell.variant, cell.config.gamma) for cell in cells[:8:2]] == [
        ("plain, num_steps=8", 0.1),
        ("../far, num_steps=8", 0.3),
        ("plain, num_steps=8", 0.2),
        ("../far, num_steps=8", 0.3),
    ]
    own = {"env_name": "Acrobot-v1", "seed": 2, "gamma": 0.3, "num_steps": 16}
    assert cells[-1].config == load_config(preset="cartpole", save_dir="", num_threads=1, **own)


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/*.toml")), ids=lambda path: path.name)
def test_the_committed_suites_are_valid(path):
    assert read_suite(path, Path("out")).cells


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("seeds = [1]", "", "environments must be a list"),
        (TOP + "variant = 1", "", "Did you mean variants"),
        (TOP + "lr = 1", "", "goes under [settings]"),
        (TOP + "final_evaluation_episodes = 0", "", "must be at least 1"),
        (TOP + "[settings]\nfinal_evaluation_episodes = 3", "", "goes above the first"),
        (TOP + "[settings]\nseed = 3", "", "List it in seeds"),
        (TOP + "[variants.a]\n[variants.b]\nlr = -1", "", "CartPole-v1, b: --lr must be"),
        (TOP + "[variants.lr0.1]\nlr = 0.1", "", "name with a dot in quotes"),
        (TOP + '[variants."a b"]\n[variants.A_b]', "", "would share"),
        (TOP + "[overrides.CartPole-v0]", "", "Did you mean CartPole-v1"),
        (TOP + "[grid]\nlr = 0.1", "", "[grid] lr must be a list"),
        (TOP.replace("2]", "1]"), "", "seed 1 is listed twice"),
        (TOP, "--seeds 3", "has no '3', only '1', '2'"),
        (TOP, "--out s.toml/x", "not a folder"),
        (TOP, "--ray local", "must be HOST:PORT"),
    ],
)
def test_mistakes_are_refused_before_any_work(cli, text, flags, message):
    Path("s.toml").write_text(text)
    status, _, err = cli("bench", "run", "s.toml", *flags.split())
    assert status == 2 and message in err
    assert not Path("runs").exists()


def test_a_run_that_no_suite_started_is_replaced_only_when_asked(cli):
    Path("s.toml").write_text(TOP)
    cell = read_suite(Path("s.toml"), Path("runs/s")).cells[0]
    shutil.copytree(ROOT / "tests/data/runs/v1-ppo", cell.folder)
    status, _, err = cli("bench", "run", "s.toml")
    assert status == 2 and "no suite started the run" in err
    (cell.folder / "notes.txt").write_text("mine")
    grid.clear(cell)
    assert not grid.differences(cell) and (cell.folder / "notes.txt").exists()


def test_an_address_without_a_cluster_is_refused_at_once(cli):
    Path("s.toml").write_text(TOP)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        status, _, err = cli(
            "bench", "run", "s.toml", "--ray", "{}:{}".format(*unused.getsockname())
        )
    assert status == 2 and "nothing answers there" in err
