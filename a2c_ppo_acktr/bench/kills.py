"""A fault drill: one run is killed again and again, and must end as an unbroken one does."""

import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from a2c_ppo_acktr.core.errors import RunError
from a2c_ppo_acktr.core.files import read_json
from a2c_ppo_acktr.runs.files import PARTIAL_SUFFIX
from a2c_ppo_acktr.runs.folder import RunFolder

_DEFAULT_FLAGS = (
    *("--env-name", "Hopper-v5", "--algo", "ppo", "--use-gae", "--use-linear-lr-decay"),
    *("--num-processes", "5", "--num-steps", "32", "--num-mini-batch", "4"),
    *("--save-interval", "2", "--log-interval", "1", "--save-dir", ""),
)
_STEPS_PER_KILL = 3200
_LONGEST_LIFE = 0.2  # seconds of training before a kill at a random moment


def kill_and_resume(kills: int, seed: int, flags: Sequence[str]) -> bool:
    """Every second kill aims at a checkpoint write. The worker count changes at each restart."""
    generator = random.Random(seed)
    budget = ("--num-env-steps", str(kills * _STEPS_PER_KILL))
    command = [sys.executable, "-m", "a2c_ppo_acktr", "train", *_DEFAULT_FLAGS, *budget, *flags]
    with tempfile.TemporaryDirectory() as parent:
        unbroken, broken = RunFolder(Path(parent, "unbroken")), RunFolder(Path(parent, "broken"))
        _finish(_start(command, unbroken, workers=0))
        in_a_write = 0
        for kill in range(kills):
            with _start(command, broken, workers=generator.randrange(3)) as process:
                _wait_for(process, partial(_has_resumed, broken, kill))
                time.sleep(generator.uniform(0, _LONGEST_LIFE))
                if kill % 2:
                    _wait_for(process, lambda: _is_writing(broken))
                process.kill()
            in_a_write += _is_writing(broken)
        _finish(_start(command, broken, workers=1))
        expected, found = _outcome(unbroken), _outcome(broken)
    print(f"{kills} kills, {in_a_write} of them inside a checkpoint write.")
    for label, (weights, episodes) in (("Unbroken", expected), ("Resumed ", found)):
        print(f"{label}: weights {weights}, {len(episodes)} episodes")
    print("The same." if found == expected else "THEY DIFFER.")
    return found == expected


def _start(command: list[str], folder: RunFolder, workers: int) -> subprocess.Popen[str]:
    place = ["--resume", "--log-dir", str(folder.path), "--num-workers", str(workers)]
    pipe = subprocess.PIPE
    return subprocess.Popen([*command, *place], stdout=pipe, stderr=pipe, text=True)


def _finish(process: subprocess.Popen[str]) -> None:
    _, errors = process.communicate()
    if process.returncode:
        raise RunError(f"A run that was left alone failed:\n{errors}")


def _wait_for(process: subprocess.Popen[str], condition: Callable[[], bool]) -> None:
    while not condition():
        if process.poll() is not None:
            _finish(process)
            raise RunError("The run ended before its last kill. Give it more --num-env-steps.")
        time.sleep(1e-4)


def _has_resumed(folder: RunFolder, times: int) -> bool:
    time.sleep(0.01)  # leaves the cores to the run while it starts
    return folder.manifest.exists() and len(read_json(folder.manifest)["resumes"]) == times


def _is_writing(folder: RunFolder) -> bool:
    return any(folder.checkpoints.glob(f".*{PARTIAL_SUFFIX}"))


def _outcome(folder: RunFolder) -> tuple[Any, list[str]]:
    rows = folder.monitor.read_text().splitlines()[2:]
    weights = read_json(folder.summary)["weights_sha256"]
    return weights, [row.rpartition(",")[0] for row in rows]
