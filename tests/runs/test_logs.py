"""The two logs: their columns, and how a resume cuts them back."""

import csv
import io
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.monitor import load_results

from a2c_ppo_acktr import UsageError, resume
from a2c_ppo_acktr.core.types import Episode, UpdateResult
from a2c_ppo_acktr.runs.history import EpisodesSoFar, History
from a2c_ppo_acktr.runs.logs import MonitorFile, ProgressFile
from tests.support.runs import ROOT, episodes, progress

MONITOR, PROGRESS = Path("0.monitor.csv"), Path("progress.csv")
PLAYED = [(index * 1.25 - 3, 1000 + index) for index in range(8)]
FIVE = EpisodesSoFar(5, PLAYED[3:5], seconds=4.75)


def table(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def spreadsheet(text):
    """As one in Germany saves it: every line is cut into cells, and padded."""
    rows, out = [line.split(",") for line in text.splitlines()], io.StringIO()
    width = max(map(len, rows))
    csv.writer(out, delimiter=";").writerows(
        [cell if '"' in cell else cell.replace(".", ",") for cell in row]
        + [""] * (width - len(row))
        for row in rows
    )
    return out.getvalue().encode("utf-8-sig")


def upside_down(text):
    lines = text.splitlines(keepends=True)
    top = 1 + text.startswith("#")
    return "".join(lines[:top] + lines[top:][::-1]).encode()


SAVED_AGAIN = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "semicolons": lambda text: text.replace(",", ";").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "spreadsheet": spreadsheet,
    "sorted": upside_down,
}


def write_logs():
    with closing(MonitorFile(MONITOR, "Game")) as monitor, closing(ProgressFile(PROGRESS)) as rows:
        for index, (score, length) in enumerate(PLAYED):
            monitor.add([Episode(score, length, 0, {"cost": index / 4})], index + 0.5)
            rows.add({"update": index + 1, "env_steps": 1024 * index, "lr": 1.5e-5 * index})


def resume_logs():
    with closing(MonitorFile(MONITOR, "Game", FIVE)) as monitor:
        monitor.add([Episode(9.5, 9, 0)], 9)
    with closing(ProgressFile(PROGRESS, 5)) as rows:
        rows.add({"update": 6, "env_steps": 9})


@pytest.mark.parametrize("how", SAVED_AGAIN)
def test_logs_that_were_saved_again_are_cut_as_clean_ones_and_kept(how):
    write_logs()
    expected = [[float(cell) for cell in row] for row in table(MONITOR)[2:7]]
    rows, saved = table(PROGRESS)[:6], {}
    for path in (MONITOR, PROGRESS):
        path.write_bytes(saved.setdefault(path, SAVED_AGAIN[how](path.read_text())))
    resume_logs()
    assert load_results(".")[["r", "l", "t", "cost"]].to_numpy().tolist()[:5] == [
        pytest.approx(row, abs=1e-6) for row in expected
    ]
    assert episodes(".") == [*PLAYED[:5], (9.5, 9)]
    assert table(PROGRESS)[:-1] == rows and table(PROGRESS)[-1][:2] == ["6", "9"]
    resume_logs()  # they are ours again, and need no second copy
    copies = {Path(path.stem): path.read_bytes() for path in Path().glob("*.edited-*")}
    assert copies == saved and len(list(Path().iterdir())) == 4


@pytest.mark.parametrize("tail", [b"", b"12", b"12.0,1,0.", b"\0" * 99])
def test_what_a_crash_leaves_is_cut_without_a_word(tail, caplog):
    write_logs()
    for path in (MONITOR, PROGRESS):
        path.write_bytes(path.read_bytes() + tail)
    resume_logs()
    assert episodes(".") == [*PLAYED[:5], (9.5, 9)] and len(progress(".")) == 6
    assert not caplog.text and len(list(Path().iterdir())) == 2


def test_a_last_row_without_its_line_break_is_a_row():
    write_logs()
    for path, lines in ((MONITOR, 7), (PROGRESS, 6)):
        path.write_text("\n".join(path.read_text().splitlines()[:lines]))
    resume_logs()
    assert episodes(".") == [*PLAYED[:5], (9.5, 9)] and len(progress(".")) == 6


def test_with_episodes_removed_none_is_logged_twice_and_the_run_says_so(caplog):
    write_logs()
    lines = MONITOR.read_text().splitlines(keepends=True)
    MONITOR.write_text("".join(lines[:3] + lines[5:]))
    resume_logs()
    assert episodes(".") == [PLAYED[0], *PLAYED[3:5], (9.5, 9)]
    assert "has 3 episodes from before the checkpoint, where the run played 5" in caplog.text


def test_a_column_of_notes_stays():
    write_logs()
    header, *rows = PROGRESS.read_text().splitlines()
    PROGRESS.write_text("\n".join([f"{header},note", *(f'{row},"so, so"' for row in rows)]))
    resume_logs()
    assert [row["note"] for row in progress(".")] == ["so, so"] * 5 + [""]


def test_a_log_that_cannot_be_read_is_refused_and_left():
    write_logs()
    MONITOR.write_text(before := MONITOR.read_text().replace("1001", "oops"))
    with pytest.raises(UsageError, match="line 4.*oops"):
        resume_logs()
    assert MONITOR.read_text() == before


def test_an_earlier_releases_run_resumes_from_logs_that_were_saved_again():
    for name in ("clean", "edited"):
        shutil.copytree(ROOT / "tests" / "data" / "runs" / "v1-ppo", name)
    for path in Path("edited").glob("*.csv"):
        text = path.read_text()
        late = "9.0,9,99.0" if "monitor" in path.name else "4" + text.splitlines()[-1][1:]
        path.write_bytes(spreadsheet(f"{text}{late}\n"))
    resume("clean"), resume("edited")
    assert episodes("edited") == episodes("clean")
    for column in ("update", "value_loss", "approx_kl"):
        assert [row[column] for row in progress("edited")] == [
            row[column] for row in progress("clean")
        ]


NAMES = st.text("ab=+-@'\" ,;\t\r\né", min_size=1, max_size=4).map(
    lambda name: " ".join(name.split()) or "_"
)


@given(st.lists(st.dictionaries(NAMES, st.integers(0, 9), max_size=2), max_size=5), st.data())
def test_any_metric_gets_a_column_of_plain_text_whenever_it_appears(metrics, data):
    rows = [{"update": n, "env_steps": n} | each for n, each in enumerate(metrics, 1)]
    checkpoint = data.draw(st.integers(0, len(rows)))
    PROGRESS.unlink(missing_ok=True)
    for start in (0, checkpoint):
        with closing(ProgressFile(PROGRESS, start)) as file:
            for row in rows[start:]:
                before = table(PROGRESS)[0]
                file.add(row)
                assert table(PROGRESS)[0][: len(before)] == before
            assert file.rows() == rows
    header, *cells = table(PROGRESS)
    assert {len(row) for row in cells} <= {len(header)} and len(set(header)) == len(header)
    assert not any(name.lstrip().startswith(tuple("=+-@")) for name in header)
    assert all(name in header or f"'{name}" in header for row in rows for name in row)
    assert not list(Path().glob("*.edited-*"))


def test_a_name_with_odd_spaces_keeps_its_column_after_a_resume():
    for update in (1, 2):
        with closing(ProgressFile(PROGRESS, update - 1)) as file:
            file.add({"update": update, "env_steps": update, " my\r\nloss ": update})
    assert [row["my loss"] for row in progress(".")] == ["1", "2"]
    assert not list(Path().glob("*.edited-*"))


def test_an_info_that_appears_late_is_a_column_that_sb3_reads():
    shutil.copy(ROOT / "tests" / "data" / "runs" / "v1-ppo" / MONITOR, MONITOR)
    old = episodes(".")
    with closing(MonitorFile(MONITOR, "Game", EpisodesSoFar(len(old), old, 9))) as monitor:
        infos = [{}, {"is_success": 1.0}, {}, {"t": 0.25, "a,b": 123456789.5}, {"is_success": 0.0}]
        monitor.add([Episode(1.0, 2, 0, each) for each in infos], 10)
    frame = load_results(".").fillna(-1)
    assert episodes(".") == old + [(1, 2)] * 5
    assert frame["is_success"].tolist() == [-1] * len(old) + [-1, 1, -1, -1, 0]
    assert frame[["info/t", "a,b"]].iloc[-2].tolist() == [0.25, 123456789.5]


def test_an_info_is_the_mean_of_the_last_hundred_episodes_that_had_it():
    def update(infos):
        played = [Episode(float(index), 1, 0, each) for index, each in enumerate(infos)]
        return UpdateResult(1, 1, False, played, {"collect_seconds": 0, "update_seconds": 0}, [])

    history, restored = History(), History()
    history.add(update([{}] * 4))
    assert "info/x" not in history.row() and history.row()["median_return"] == 1.5
    history.add(update([{"x": float(index)} for index in range(150)] + [{}] * 120))
    restored.load_state_dict(history.state_dict())
    assert history.row()["info/x"] == restored.row()["info/x"] == 99.5
    restored.add(update([{"x": 150.0}]))
    assert restored.row()["info/x"] == 100.5
