"""The cache's own logic, with a stand-in for the compiler."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from a2c_ppo_acktr import RunError
from a2c_ppo_acktr.engines.compiled import aot, cache
from a2c_ppo_acktr.engines.compiled.sources import Untraceable
from a2c_ppo_acktr.engines.compiled.tape import Tape

TAPE = {"acting": Tape((), 0, (), ())}


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    folders = []

    def run(command, **_):
        folders.append(Path(command[-1]))
        (folders[-1] / aot.LIBRARY).write_text("half")
        time.sleep(0.05)
        (folders[-1] / aot.LIBRARY).write_text("whole")
        return subprocess.CompletedProcess(command, 0)

    cache._setting()
    monkeypatch.setenv("A2C_PPO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setattr(aot, "load", lambda folder: (folder / aot.LIBRARY).read_text())
    return folders


def test_runs_that_start_together_share_one_compile(compiles, caplog):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(cache.load, [TAPE] * 4)) == [["whole"]] * 4
    assert len(compiles) == 1
    assert "Compiling acting" in caplog.text
    caplog.clear()
    cache.load(TAPE)
    assert (len(compiles), caplog.text) == (1, "")


@pytest.mark.parametrize("name", [aot.LIBRARY, "sha256"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(b"\xff")])
def test_a_damaged_entry_is_rebuilt(compiles, name, damage):
    cache.load(TAPE)
    damage(compiles[0] / name)
    assert cache.load(TAPE) == ["whole"]
    assert len(compiles) == 2


def test_another_processor_gets_another_entry(compiles, monkeypatch):
    cache.load(TAPE)
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"cpu_name": "another"})
    monkeypatch.setattr(cache, "_setting", cache._setting.__wrapped__)
    cache.load(TAPE)
    assert len(set(compiles)) == 2


def test_it_compiles_elsewhere_if_its_folder_cannot_be_made(compiles, monkeypatch, caplog):
    Path("file").touch()
    monkeypatch.setenv("A2C_PPO_CACHE_DIR", str(Path("file").resolve()))
    assert cache.load(TAPE) == ["whole"]
    assert "cannot be written. Set A2C_PPO_CACHE_DIR" in caplog.text


def test_a_killed_compile_ends_the_run_and_picks_no_other_engine(compiles, monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess((), -9))
    with pytest.raises(RunError, match="Compiling acting was ended by SIGKILL"):
        cache.load(TAPE)


def test_a_failed_compile_names_its_log_and_is_not_kept(compiles, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess((), 1, b"no"))
        with pytest.raises(Untraceable, match=r"failed to compile acting; .*log\.txt says why"):
            cache.load(TAPE)
    assert [each.read_text() for each in cache.cache_folder().glob("*/log.txt")] == ["no"]
    assert cache.load(TAPE) == ["whole"]
