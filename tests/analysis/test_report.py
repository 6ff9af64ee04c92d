import csv
import json
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.analysis.folders import monitor, run_folder, seeds
from tests.support.runs import ROOT


@pytest.fixture
def report(cli):
    def rows(*arguments):
        status, out, err = cli("report", *arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return rows


def counts(rows):
    return sorted((row["env_name"], row["label"], row["runs"]) for row in rows)


def test_a_score_is_the_mean_of_the_last_100_episodes(report):
    for seed, score in enumerate([1, 2, 3, 10]):
        monitor(f"logs/task-{seed}/0.monitor.csv", [-999] * 7 + [score - 1, score + 1] * 50)
    (row,) = report("logs", "logs/task-0")
    assert (row["env_name"], row["runs"], row["mean"], row["iqm"]) == ("Task-v0", 4, 4, 2.5)
    assert 1 <= row["ci_low"] < 2.5 < row["ci_high"] <= 10
    (alone,) = report("logs/task-3")
    assert (alone["iqm"], alone["ci_low"], alone["mean_ci_high"]) == (10, None, None)


def test_only_settings_that_can_change_learning_split_groups(report):
    run_folder("a/1", [1], seed=1, log_dir="x", num_workers=2, log_interval=3, engine="torch")
    run_folder("a/2", [1], seed=2, eval_interval=5, save_dir="", kfac_decay=0.5, gae_lambda=0.1)
    older = run_folder("a/3", [1], seed=3) / "run.json"
    older.write_text(older.read_text().replace('"critic_keys": [], ', ""))
    run_folder("b", [1], lr=1e-3)
    run_folder("c", [1], lr=1e-3, env_name="Other-v0", gamma=0.5)
    assert counts(report(".")) == [
        ("Other-v0", "PPO, lr=0.001", 1),
        ("Task-v0", "PPO, lr=0.0007", 3),
        ("Task-v0", "PPO, lr=0.001", 1),
    ]


def test_long_labels_are_cut_to_what_tells_groups_apart(cli):
    run_folder("a", [1])
    run_folder("b", [1], lr=0.1, gamma=0.5, eps=0.1, hidden_sizes=(8, 8))
    run_folder("c", [1], algo="a2c")
    _, out, err = cli("report", ".")
    assert "PPO, lr=0.1 " in out and "A2C, lr=0.0007 " in out
    assert "differ in eps, gamma, hidden_sizes" in err


def test_other_peoples_runs_group_by_path_less_seed_and_environment(report):
    for name in ("ppo/Task-v0_1", "ppo/Task-v0_2", "lr_1e-3/seed1", "lr_1e-3/seed2"):
        monitor(f"x/{name}/monitor.csv", [1])
    for name in ("lr_1e-4", "lr_1e-5", "td3", "td4"):
        monitor(f"x/{name}/monitor.csv", [1])
    monitor("x/ppo/Other-v1_1/monitor.csv", [1], env="Other-v1")
    found = {(env, label): runs for env, label, runs in counts(report("x"))}
    assert found.pop(("Task-v0", "ppo")) == found.pop(("Task-v0", "lr_1e-3")) == 2
    assert [label for _, label in found] == ["ppo", "lr_1e-4", "lr_1e-5", "td3", "td4"]
    assert counts(report("x", "--labels", "all")) == [("Other-v1", "all", 1), ("Task-v0", "all", 8)]


def test_labels_keep_apart_runs_with_the_same_settings(cli, report):
    seeds("old", [1, 2])
    seeds("new", [3, 4])
    assert cli("report", "old", "new")[1].count("has its seed") == 2
    rows = report("old", "new", "--labels", "before", "after")
    assert [(row["label"], row["mean"]) for row in rows] == [("after", 3.5), ("before", 1.5)]


def test_a_seed_counts_once_however_often_it_was_run(cli, report):
    for name in "abc":
        run_folder(f"r/{name}", [7] * 3)
    (row,) = report("r")
    assert (row["runs"], row["mean"], row["ci_low"]) == (1, 7, None)
    run_folder("r/d", [9] * 3, seed=2)
    run_folder("r/restarted", [0], seed=2, status="interrupted")
    assert report("r")[0]["scores"] == [7, 9]
    status, _, err = cli("plot", "r", "--out", "f.svg")
    assert (
        status == 0 and "r/restarted is left out" in err and "2 runs" in Path("f.svg").read_text()
    )


def test_a_run_that_stopped_early_is_listed_and_left_out(cli, report):
    run_folder("r/whole", [8] * 20)
    run_folder("r/stub", [1], lr=0.5, status="interrupted")  # in a group of its own
    assert [row["scores"] for row in report("r")] == [[8], []]
    assert "r/stub is left out: it has only 10 steps" in cli("report", "r")[1]
    for seed, episodes in enumerate([20, 19, 1]):
        monitor(f"theirs/{seed}/monitor.csv", [episodes] * episodes)
        run_folder(f"running/{seed}", [episodes] * episodes, seed=seed, status=None)
    assert report("theirs")[0]["scores"] == report("running")[0]["scores"] == [20, 19]
    assert "2 unfinished run(s) count as they stand" in cli("report", "running")[1]


def test_no_two_groups_share_a_label(report):
    run_folder("plain", [1])
    folder = run_folder("cell", [1])
    cell = json.loads((folder / "run.json").read_text()) | {"variant": "PPO"}
    (folder / "cell.json").write_text(json.dumps(cell))
    monitor("PPO/monitor.csv", [1])
    assert [label for _, label, _ in counts(report("."))] == [
        "PPO",
        "PPO, Monitor files",
        "PPO, suite",
    ]


def test_failed_unfinished_and_short_runs_are_shown(cli, report):
    run_folder("r/1", [1] * 20, seed=1)
    run_folder("r/2", [3] * 5, seed=2, status=None)
    run_folder("r/3", [99], seed=3, status="failed")
    run_folder("r/4", [], seed=4, status=None)
    run_folder("r/5", [3] * 5, seed=5)
    (row,) = report("r")
    assert (row["runs"], row["mean"], row["failed"], row["unfinished"]) == (2, 2, 1, 2)
    for style in ("text", "markdown", "latex", "csv"):
        said = "".join(cli("report", "r", "--format", style)[1:])
        for note in ("gearbox", "r/2 is left out", "r/4 is left out", "from 50 to 200 steps"):
            assert note in said


def test_other_metrics(report):
    for seed, weights in enumerate(["abc", "of weights since replaced"]):
        progress = f"env_steps,prey/survivors\n1,5\n2,{seed}\n3,\n"
        folder = run_folder(f"r/{seed}", [1], seed=seed, progress=progress)
        evaluation = {"mean_return": 7 + seed, "weights_sha256": weights}
        (folder / "evaluation.json").write_text(json.dumps(evaluation))
    assert report("r", "--metric", "evaluation")[0]["scores"] == [7]
    assert report("r", "--metric", "prey/survivors")[0]["scores"] == [0, 1]


def test_comparisons_across_environments(cli, report):
    seeds("a/1", [0, 20], env_name="One-v0")
    seeds("a/2", [-4, -4], env_name="Two-v0")
    seeds("b/1", [10, 40], env_name="One-v0")
    seeds("b/2", [-3, -2], env_name="Two-v0")
    both = ("a", "b", "--labels", "a", "b")
    overall = report(*both, "--table", "overall")
    assert [(r["label"], r["mean"], r["iqm"]) for r in overall] == [
        ("b", 0.6875, 0.75),
        ("a", 0.125, 0),
    ]
    (pair,) = report(*both, "--table", "improvement")
    assert (pair["label"], pair["other"], pair["probability"]) == ("b", "a", 0.875)
    shares = [r["fraction"] for r in report(*both, "--table", "profile") if r["label"] == "b"]
    assert shares == [1, 0.75, 0.5, 0.5, 0]
    Path("ref.csv").write_text("env_name;low;high\nOne-v0;0;100\nTwo-v0;-4,5;0,5\n")
    (row,) = report("b", "--table", "overall", "--reference", "ref.csv")
    assert row["mean"] == pytest.approx((0.25 + 0.4) / 2)
    out = cli("report", *both)[1]
    assert all(title in out for title in ("Overall", "Probability of", "Performance profile"))


def test_names_stay_plain_text(cli, report):
    name = r'=a_b & $x^2$ 50% \input{y} [red]*z*|<i>, "q"'
    monitor("r/monitor.csv", [1], env=name)

    def written(style):
        return cli("report", "r", "--format", style, "--labels", "two\nlines")[1]

    assert report("r")[0]["env_name"] == name
    assert name in written("text")
    assert next(csv.DictReader(written("csv").splitlines(keepends=True)))["env_name"] == f"'{name}"
    html = MarkdownIt().enable("table").render(written("markdown"))
    assert r"<td>=a_b &amp; $x^2$ 50% \input{y} [red]*z*|&lt;i&gt;, &quot;q&quot;</td>" in html
    assert (
        r"=a\_b \& \$x\textasciicircum{}2\$ 50\% \textbackslash{}input\{y\} {[}red{]}{*}z{*}"
        r'\textbar{}\textless{}i\textgreater{}, "q" & two lines & $1$'
    ) in written("latex")


def test_folders_of_every_released_format_are_read(report):
    rows = report(ROOT / "tests/data/runs")
    assert sum(row["runs"] for row in rows) >= 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("empty", "no run in empty. Looked in it, and in every folder under it, for run.json and"),
        ("absent", "no folder absent"),
        ("newer", "Please upgrade"),
        ("r --labels a b", "2 names for 1 folders"),
        ("r --metric evaluatio", "Did you mean evaluation"),
        ("r --metric evaluation", "no run has an evaluation.json"),
        ("r --table improvement", "needs two groups"),
        ("r --json --format csv", "contradicts"),
        ("r --reference ref.csv", "no row for Task-v0"),
    ],
)
def test_mistakes(cli, arguments, message):
    run_folder("r", [1])
    Path("empty/inner").mkdir(parents=True)
    Path("ref.csv").write_text("env_name,low,high\nOther-v0,0,1\n")
    (run_folder("newer", [1]) / "run.json").write_text('{"format_version": 99}')
    status, out, err = cli("report", *arguments.split())
    assert (status, out) == (2, "") and message in err


def test_upstreams_evaluation_folders_are_not_runs(report):
    for path in ("up/a-1", "up/a-2"):
        monitor(f"{path}/0.monitor.csv", [1.0])
    for path in ("up/a-1_eval", "up/a-2/_eval"):
        monitor(f"{path}/0.monitor.csv", [9.0])
    assert [(row["runs"], row["mean"]) for row in report("up")] == [(2, 1)]
    assert report("up/a-1_eval")[0]["mean"] == 9


def test_the_returns_of_different_sides_get_a_note(cli):
    for side in ("prey", "predator"):
        run_folder(f"runs/{side}", [1.0], env_backend="magent", train_groups=(side,))
    assert "different sides (predator, prey)" in " ".join(cli("report", "runs")[1].split())
