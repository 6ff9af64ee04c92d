import csv
import io
import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from stable_baselines3.common.monitor import Monitor, load_results

from a2c_ppo_acktr.analysis.monitors import read_monitor, read_monitors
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
    assert episodes[3:] == ("Hopper-v2", 1500000000.25)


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
        (CLEAN.replace("r,l,t\n", ""), "names the columns r, l and t"),
        (b"PK\x03\x04", "Save it as CSV"),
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
