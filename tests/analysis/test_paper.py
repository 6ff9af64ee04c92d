"""Figures and tables as a paper needs them."""

import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

from a2c_ppo_acktr.analysis import fonts
from a2c_ppo_acktr.analysis.figures import draw_curves
from a2c_ppo_acktr.analysis.groups import group_runs
from a2c_ppo_acktr.analysis.runs import find_runs
from a2c_ppo_acktr.analysis.style import Look
from tests.analysis.folders import seeds

ALL = ("a", "b", "c", "--labels", "a", "b", "c")


@pytest.fixture(autouse=True)
def _runs(_scratch_folder):
    seeds("a/1", [1000, 1200], env_name="One-v0")
    seeds("a/2", [-4, -2], env_name="Two-v0")
    seeds("b/1", [10, 40], env_name="One-v0")
    seeds("b/2", [-1.5], env_name="Two-v0")
    seeds("c/1", [1100], env_name="One-v0")


def texts(path):
    return [e.text for e in ElementTree.parse(path).iter() if e.tag.endswith("text")]


def test_series_are_chosen_ordered_and_renamed(cli):
    chosen = ("--series", "Ours", "a", "--environments", "Two*", "One-v0", "--rename", "b", "Ours")
    more = ("--rename", "One-v0", "Walk", "--rename", "return", "Score", "--no-run-counts")
    assert cli("plot", *ALL, *chosen, *more, "--xlabel", "frames", "--out", "f.svg")[0] == 0
    words = [text for text in texts("f.svg") if text[0].isalpha()]
    assert words == ["frames", "Score", "Two-v0", "frames", "Score", "Walk", "Ours", "a"]
    rows = json.loads(cli("report", *ALL, *chosen, "--json")[1])
    assert [(row["env_name"][:3], row["label"]) for row in rows] == [
        (env, label) for env in ("Two", "One") for label in ("Ours", "a")
    ]


def test_the_size_the_font_and_the_limits_are_as_asked(cli):
    assert cli("plot", *ALL, "--size", 3.25, 4, "--columns", 1, "--font-size", 7)[0] == 0
    with Image.open("curves.png") as image:
        assert image.size == (650, 800)
    look = Look(font_size=7, xlim=(5, 25), ylim=(-9, None), font="DejaVu Serif")
    axes = draw_curves(group_runs(find_runs(["a"])), look=look).axes[0]
    assert axes.get_xlim() == (5, 25) and axes.get_ylim()[0] == -9 and axes.get_ylim()[1] > 1200
    assert (axes.yaxis.label.get_size(), axes.yaxis.label.get_fontname()) == (7, "DejaVu Serif")


@pytest.mark.filterwarnings("error")
def test_a_letter_comes_from_another_font_or_a_note_asks_for_one(cli, monkeypatch):
    monkeypatch.setattr(fonts, "get_font_names", lambda: ["STIXGeneral"])  # as on a bare machine
    assert cli("plot", "c", "--labels", "змея λ \N{HIRAGANA LETTER NO}")[2] == ""  # STIX has it
    status, _, err = cli("plot", "c", "--labels", "蛇", "--title", "साँप")
    assert status == 0 and err.count("--font that has them") == 1


def test_the_wide_table_marks_the_best_of_each_task(cli):
    def table(style, *flags):
        return cli("report", *ALL, "--table", "wide", "--format", style, *flags)[1]

    markdown = table("markdown", "--rename", "c", "c|*")
    assert r"| Environment | a | b | c\|\* |" in markdown and "of 1 to 2 run(s)" in markdown
    assert "| One-v0 | **1100** ± 141 | 25 ± 21 | **1100** |" in markdown
    assert "| Two-v0 | -3.00 ± 1.41 | **-1.50** | - |" in markdown
    assert r"Two-v0 & $-3.00$ $\pm$ $1.41$ & $\mathbf{-1.50}$ & - \\" in table("latex")
    assert "*-1.50" in table("text") and "*25" in table("text", "--metric", "training:min")
    assert "**1100** [1000, 1200]" in table("markdown", "--statistic", "iqm")
    rows = list(csv.DictReader(table("csv", "--rename", "b", "=b").splitlines()))
    assert (rows[0]["'=b mean"], rows[1]["c mean"]) == ("25.0", "")
    assert "XeLaTeX" in table("latex", "--rename", "a", "蛇") and "XeLaTeX" not in table("latex")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plot --series d", "--series: nothing is called 'd'. There are 'a', 'b', 'c'"),
        ("plot --rename retrun R", "--rename: nothing is called 'retrun'"),
        ("report --rename a b", "makes two groups into b on One-v0"),
        ("report --rename a x --rename a y", "two names"),
        ("report --series c --environments Two-v0", "None of these --series"),
        ("report --statistic iqm", "needs --table wide"),
        ("plot --ylim 5 1", "lower limit first"),
        ("plot --ylim 1e6 auto", "--ylim leaves out all of One-v0"),
        ("plot --xlim 0 nan", "must be a number"),
        ("plot --size 640 480", "from 1 to 50"),
        ("plot --size 1 1 --font-size 30", "no room"),
        ("plot --font DejaVu-Serif", "Did you mean DejaVu Serif"),
    ],
)
def test_mistakes(cli, arguments, message):
    verb, *flags = arguments.split()
    status, _, err = cli(verb, *ALL, *flags)
    assert status == 2 and message in err and not Path("curves.png").exists()
