import csv
import io
import math
import re
import tracemalloc
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor, load_results

from a2c_ppo_acktr.analysis.curve import trailing_mean
from a2c_ppo_acktr.analysis.monitors import read_monitor, read_monitors
from a2c_ppo_acktr.analysis.runs import find_runs
from a2c_ppo_acktr.core.errors import UsageError
from tests.analysis.folders import monitor
from tests.support.runs import ROOT

CLEAN = (
    '# {"t_start": 1500000000.25, "env_id": "Hopper-v2"} \n'
    "r,l,t\n-5.5,8,0.125\n1286.156,1000,12.5\n17.0,376,2037.75\n"
)
ROWS = [[-5.5, 1286.156, 17.0], [8, 1000, 376], [0.125, 12.5, 2037.75]]


def spreadsheet(text):
    """Opened and saved in German: the JSON is cut into cells, quoted and padded."""
    saved = io.StringIO()
    for row in csv.reader(text.splitlines()):
        cells = [c.replace(".", ",") if re.fullmatch(r"[-\d.]+", c) else c for c in row]
        csv.writer(saved, delimiter=";").writerow([*cells, "", ""][:3])
    return "\ufeff" + saved.getvalue()


def extra_column(text):
    return re.sub(r"(?m)(?<=\d)$", ',"a, b"', text).replace("r,l,t", "r,l,t,note")


SAME = {
    "clean": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "baselines on windows": lambda text: text.replace("\n", "\r\r\n"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n  \n,,\n"),
    "no final line break": str.rstrip,
    "cut in r": lambda text: text + "99",
    "cut in l": lambda text: text + "99.5,1",
    "cut before t": lambda text: text + "99.5,12,",
    "cut in t": lambda text: text + "99.5,12,20",
    "zeros after a power cut": lambda text: text + "\0" * 9,
    "json glued to names": lambda text: text.replace("} \n", "} "),
    "names glued to row": lambda text: text.replace("r,l,t\n", "r,l,t"),
    "all three glued": lambda text: text.replace("\n", "", 2),
    "extra column": extra_column,
    "spreadsheet": spreadsheet,
    "marks replaced throughout": lambda text: text.replace(",", ";").replace(".", ","),
    "thousands": lambda text: spreadsheet(text).replace("1286", "1.286").replace("1000", "1.000"),
    "no names": lambda text: text.replace("r,l,t\n", ""),
    "no names, in a spreadsheet": lambda text: spreadsheet(text.replace("r,l,t\n", "")),
    "names in capitals": lambda text: text.replace("r,l,t", "R,L,T"),
    "tabs": lambda text: text.replace(",", "\t"),
    "sorted by a spreadsheet": lambda t: "\n".join(t.split("\n")[i] for i in (0, 1, 3, 4, 2, 5)),
}


def read(content):
    path = Path("0.monitor.csv")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_monitor(path)


@pytest.mark.parametrize("change", SAME.values(), ids=SAME)
def test_a_changed_file_gives_the_clean_figures(change):
    episodes = read(change(CLEAN))
    assert [column.tolist() for column in episodes[:3]] == ROWS
    assert episodes[4:] == ("Hopper-v2", 1500000000.25)


def test_a_file_can_be_read_after_every_byte_that_is_written():
    for size in range(len(CLEAN) + 1):
        episodes = read(CLEAN[:size])
        count = len(episodes.returns)
        assert max(CLEAN[:size].count("\n") - 2, 0) <= count
        assert episodes.returns.tolist() == ROWS[0][:count]
        assert episodes.lengths.tolist() == ROWS[1][:count]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("-5.5", "nan"), "line 3: r is 'nan'"),
        (CLEAN.replace("-5.5", "#N/A"), "line 3: r is '#N/A'"),
        (CLEAN.replace(",376", ",3.5"), "line 5: l is '3.5', not a count"),
        (CLEAN.replace("-5.5", "-5,5"), "line 3: 4 cells, where the header has 3"),
        (CLEAN.replace(",0.125", ""), "line 3: 2 cells"),
        (CLEAN.replace(",", ";").replace("1286.156", "1.286.156"), "line 4: r is '1.286.156'"),
        ('r,l,t\n"1,234",5,6\n', "line 2: r is '1,234'"),
        (extra_column(CLEAN).replace("note\n", "note"), "line 2: the first row is joined"),
        (CLEAN.replace("r,l,t\n", "a,b,c\n"), "names the columns r, l and t"),
        (b"PK\x03\x04\x14\0\x08\x81\xff", "Save it as UTF-8"),
        (CLEAN.replace("17.0", '"17.0'), "Mend its quotes"),
    ],
)
def test_what_is_unclear_is_refused_by_file_and_line(content, message):
    with pytest.raises(UsageError, match=f"0.monitor.csv.*{re.escape(message)}"):
        read(content)


def test_the_files_of_a_run_merge_by_the_clock():
    early = monitor("0.monitor.csv", [1, 4], start=100, times=[1, 30])
    late = monitor("1.monitor.csv", [2, 3], start=110, times=[0.5, 2])
    episodes = read_monitors([early, late])
    assert episodes.returns.tolist() == [1, 2, 3, 4]
    assert episodes.seconds.tolist() == [1, 10.5, 12, 30]
    with pytest.raises(UsageError, match="different environments"):
        read_monitors([early, monitor("2.monitor.csv", [1], env="Other-v0")])


def test_files_are_found_whatever_the_case_of_their_names():
    monitor("a/0.monitor.CSV", [1])
    monitor("a/1.Monitor.csv", [2])
    Path("a/progress.CSV").write_text("env_steps,loss\n1,7\n")
    (run,) = find_runs(["a"])
    assert (run.score("training"), run.score("loss")) == (1.5, 7)


def test_a_file_that_was_appended_to_keeps_its_order():
    times = [*range(1, 11), *range(1, 11)]
    episodes = read_monitor(monitor("monitor.csv", list(range(20)), times=times))
    assert episodes.returns.tolist() == list(range(20))
    assert episodes.seconds.tolist() == list(range(1, 21))


def test_we_and_stable_baselines3_read_each_others_files():
    for rank in range(2):
        with Monitor(gymnasium.make("CartPole-v1"), str(rank)) as env:
            for seed in range(3):
                env.reset(seed=10 * rank + seed)
                while not env.step(rank)[2]:
                    pass
    for folder in (Path(), ROOT / "tests/data/runs/v1-ppo"):
        theirs, ours = load_results(str(folder)), read_monitors(sorted(folder.glob("*monitor.csv")))
        assert ours.env_name == "CartPole-v1" and len(ours.returns) >= 6
        np.testing.assert_allclose(np.transpose(ours[:3]), theirs[["r", "l", "t"]], atol=1e-5)


def test_a_file_that_stable_baselines3_began_by_appending_is_read(caplog):
    with Monitor(gymnasium.make("CartPole-v1"), "a", override_existing=False) as env:
        for seed in range(3):
            env.reset(seed=seed)
            while not env.step(0)[2]:
                pass
    assert read_monitor(Path("a.monitor.csv")).returns.tolist() == env.get_episode_rewards()
    assert "no line names the columns" in caplog.text


@pytest.mark.parametrize("in_german", [False, True])
def test_further_columns_of_numbers_are_infos(in_german):
    def saved(text):
        if not in_german:
            return text
        rows = [[c.replace(".", ",") for c in row] for row in csv.reader(io.StringIO(text))]
        csv.writer(written := io.StringIO(), delimiter=";").writerows(rows)
        return written.getvalue()

    header = 'r,l,t,is_success,"a;;;;;;, ""b""\nc",\'=T\n'
    infos = read(saved(header + "1,5,0.5,True,,\n2,5,1.5,False,,2.5\n3,5,2.5,,7,\n")).infos
    assert list(infos) == ["info/is_success", 'info/a;;;;;;, "b"\nc', "info/=T"]
    nan = math.nan
    np.testing.assert_equal(list(infos.values()), [[1, 0, nan], [nan, nan, 7], [nan, 2.5, nan]])
    assert not read(extra_column(CLEAN)).infos


def test_a_long_file_takes_no_object_per_cell():
    rows = "".join(f"{n % 500}.5,{n % 500},{n}.25,{'1' * (n % 2)}\n" for n in range(50_000))
    read(CLEAN)  # for what it imports
    tracemalloc.start()
    episodes = read("r,l,t,is_success\n" + rows + "17.5,1")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(episodes.returns) == 50_000 and peak < 150 * 50_000


@pytest.mark.parametrize("window", [1, 2, 7, 100, 10**9])
def test_a_huge_score_spoils_only_the_windows_that_hold_it(window):
    values = np.random.default_rng(0).normal(5, 1, 250)
    values[[3, 120]] = -1e20, math.inf
    exact = [math.fsum(last := values[max(n - window, 0) : n]) / len(last) for n in range(1, 251)]
    np.testing.assert_allclose(trailing_mean(values, window), exact, rtol=1e-12)
    assert not len(trailing_mean(np.empty(0), window))
